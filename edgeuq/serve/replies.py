"""An answer on its way out. It is written and sent in pieces, so that no whole copy is made."""

import json
from collections import deque

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from edgeuq.serve.admission import Visit
from edgeuq.serve.recorder import Recorder
from edgeuq.serve.requests import Answer
from edgeuq.serve.service import Served
from edgeuq.tables.results.writer import as_lines

_PIECE_BYTES = 2**19


class Reply(Response):
    """It keeps its room until the client has taken it."""

    def __init__(self, visit: Visit, pieces: list[bytes], headers: dict[str, str], kind: str):
        size = sum(map(len, pieces))
        super().__init__(None, 200, headers | {"content-length": str(size)}, kind)
        self._visit = visit
        self._pieces = deque(pieces if size > _PIECE_BYTES else [b"".join(pieces)])
        visit.start_answer(size)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while self._pieces:
                body, more = self._pieces.popleft(), bool(self._pieces)
                await send({"type": "http.response.body", "body": body, "more_body": more})
        finally:
            self._visit.end()


def result_pieces(answer: Answer, served: Served, recorder: Recorder | None) -> list[bytes]:
    """Each result is the line that `score` would write, which any log gets too."""
    plan, pieces, end = served.plan, list[bytes](), 0
    stamp = plan.stamp if recorder else plan.origin
    how = plan.bundle.manifest.labels, plan.options.top_classes, stamp
    for rows in answer.rows.pieces(max(_PIECE_BYTES // served.bytes_a_row, 1)):
        own = slice(end, end := end + len(rows))
        lines = as_lines(rows, {name: each[own] for name, each in answer.fields.items()}, *how)
        start = b", " if pieces else b'{"results": ['
        pieces.append(start + lines.rstrip(b"\n").replace(b"\n", b", "))
        if recorder:
            recorder.add(lines)
    warnings = f', "warnings": {json.dumps(answer.warnings)}' if answer.warnings else ""
    return [*pieces, f"]{warnings}}}\n".encode()]

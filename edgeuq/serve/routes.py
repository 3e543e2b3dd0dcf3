"""The server's paths, who may use them, and how each failure is answered."""

import dataclasses
import hmac
import json
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from edgeuq.errors import EdgeuqError, OptionError, RowError, first_line
from edgeuq.serve import inference_protocol, metrics, requests
from edgeuq.serve.inference_protocol import HEADER_LENGTH, MODEL_VERSION
from edgeuq.serve.modalities import REQUEST_INPUTS, TensorLayout
from edgeuq.serve.requests import Admission, Answer, Asked, Refusal, json_object
from edgeuq.serve.service import Served, Service
from edgeuq.tables.results.lines import JsonLines
from edgeuq.tables.results.writer import ResultWriter
from edgeuq.tables.table import show
from edgeuq.version import VERSION

_JSON = "application/json"
_EXAMPLE = '{"inputs": [...]}'
_HEADERS_OF_STATUS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class Routes:
    def __init__(self, service: Service, key: str) -> None:
        self._service = service
        self._key = key.encode(errors="surrogateescape")
        self._admission = Admission()
        service.metrics.queue.set_function(lambda: self._admission.requests.used)

    def application(self) -> Starlette:
        models = ("/v2/models/{model}", "/v2/models/{model}/versions/{version}")
        routes = [
            self._scoring("/predict", self._predict),
            *(self._scoring(f"{model}/infer", self._infer) for model in models),
            # A supervisor asks these without a token.
            self._telling("/health", self._health, is_open=True),
            self._telling("/v2/health/live", lambda _: _json({"live": True}), is_open=True),
            self._telling("/v2/health/ready", lambda _: _json({"ready": True}), is_open=True),
            self._telling("/info", self._info),
            self._telling("/metrics", self._metrics),
            self._telling("/v2", self._server_metadata),
            *(self._telling(model, self._model_metadata) for model in models),
            *(self._telling(f"{model}/ready", self._model_ready) for model in models),
        ]
        return Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})

    def _telling(
        self, path: str, tell: Callable[[Request], Response], is_open: bool = False
    ) -> Route:
        async def endpoint(request: Request) -> Response:
            try:
                if not is_open:
                    self._check_token(request)
                return tell(request)
            except Exception as error:
                return self._failure(error)

        return Route(path, endpoint)

    def _scoring(self, path: str, score: Callable[[Request, bytes], Awaitable[Response]]) -> Route:
        async def endpoint(request: Request) -> Response:
            start = time.perf_counter()
            try:
                self._check_token(request)
                with ExitStack() as held:
                    response = await score(request, await self._admission.body(request, held))
            except Exception as error:
                response = self._failure(error)
            self._service.metrics.count_request(response.status_code, time.perf_counter() - start)
            return response

        return Route(path, endpoint, methods=["POST"])

    async def _predict(self, request: Request, body: bytes) -> Response:
        served, kind = self._service.served, request.headers.get("content-type", "").lower()
        if kind.startswith("multipart/"):
            raise Refusal(415, f"This is a form. Send {_EXAMPLE}, or a file's bytes as the body.")
        # curl calls every body a form unless it is told otherwise, so the type alone cannot say.
        is_json = kind.startswith(_JSON) or body.lstrip().startswith(b"{")
        if is_json or not REQUEST_INPUTS[served.plan.engine.modality.settings.kind].takes_files:
            document = json_object(body, _EXAMPLE)
            if unknown := document.keys() - {"inputs", "sample_rate"}:
                raise Refusal(
                    400,
                    f"A request cannot set {show(min(unknown))}. Options are given to "
                    "`edgeuq serve` when it starts.",
                )
            asked = Asked(document["inputs"], document.get("sample_rate"))
        else:
            asked = Asked([body])
        answer = await self._answer(asked, served)
        return Response(_results(answer, served), 200, _version_header(served), _JSON)

    async def _infer(self, request: Request, body: bytes) -> Response:
        served = self._named_model(request)
        inference = inference_protocol.read_inference(
            body, request.headers.get(HEADER_LENGTH), _input_layout(served), served.fields
        )
        answer = await self._answer(inference.asked, served)
        text, binary = inference_protocol.write_inference(inference, answer, served.name)
        headers = _version_header(served) | ({HEADER_LENGTH: str(len(text))} if binary else {})
        return Response(
            text + binary, 200, headers, "application/octet-stream" if binary else _JSON
        )

    async def _answer(self, asked: Asked, served: Served) -> Answer:
        with self._admission.rows.taking(len(asked.inputs)):
            return await self._service.batcher.answer(asked, served.plan)

    def _health(self, request: Request) -> Response:
        """The cause of a failed reload names paths, so only `/info` gives it."""
        status = "stale" if self._service.reload_error else "ok"
        return _json({"status": status, "version": self._service.served.plan.bundle.version})

    def _info(self, request: Request) -> Response:
        self._service.catch_up()
        served = self._service.served
        plan, manifest = served.plan, served.plan.bundle.manifest
        options = dataclasses.asdict(plan.options)
        options = options.pop("sampling") | options | {"early_exit": plan.engine.early_exit}
        monitor: dict[str, Any] = {"watching": False, "reason": served.why_unwatched}
        if watch := served.watch:
            alarms = [dataclasses.asdict(alarm) for alarm in watch.seen.alarms]
            monitor = {"watching": True, "rows": watch.seen.rows, "alarms": alarms}
        return _json(
            {
                "name": served.name,
                "version": plan.bundle.version,
                "edgeuq": VERSION,
                "device": str(plan.engine.device),
                "task": manifest.task.name,
                "input": plan.engine.modality.describe(),
                "labels": manifest.labels,
                "fields": list(served.fields),
                "calibrated": plan.calibrated,
                "options": options,
                "limits": {
                    "request_bytes": requests.MOST_BYTES,
                    "request_rows": requests.MOST_ROWS,
                    "queue_requests": requests.QUEUE_REQUESTS,
                    "queue_bytes": requests.QUEUE_BYTES,
                    "queue_rows": requests.QUEUE_ROWS,
                },
                "reload_error": self._service.reload_error,
                "monitor": monitor,
            }
        )

    def _metrics(self, request: Request) -> Response:
        self._service.catch_up()
        return Response(self._service.metrics.text(), media_type=metrics.CONTENT_TYPE)

    def _server_metadata(self, request: Request) -> Response:
        return _json({"name": "edgeuq", "version": VERSION, "extensions": ["binary_tensor_data"]})

    def _model_metadata(self, request: Request) -> Response:
        served = self._named_model(request)
        outputs = inference_protocol.output_layouts(served.fields)
        return _json(
            {
                "name": served.name,
                "versions": [MODEL_VERSION],
                "platform": "edgeuq",
                "inputs": [_input_layout(served)._asdict()],
                "outputs": [layout._asdict() for layout in outputs],
            }
        )

    def _model_ready(self, request: Request) -> Response:
        return _json({"name": self._named_model(request).name, "ready": True})

    def _named_model(self, request: Request) -> Served:
        served, named = self._service.served, request.path_params
        if named["model"] != served.name:
            raise Refusal(404, f"There is no model {show(named['model'])}. Use {served.name!r}.")
        if named.get("version", MODEL_VERSION) != MODEL_VERSION:
            raise Refusal(404, f"The model's only version is {MODEL_VERSION}. Leave it out.")
        return served

    def _check_token(self, request: Request) -> None:
        if not self._key:
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(token.strip().encode("latin-1"), self._key)
        if scheme.lower() != "bearer" or not is_right:
            raise Refusal(401, "Send this server's token in the header Authorization: Bearer TOKEN")

    def _failure(self, error: Exception) -> Response:
        if isinstance(error, Refusal):
            return _json({"error": str(error)}, error.status)
        if isinstance(error, RowError) and error.row is not None:
            return _json({"error": str(error), "row": error.row}, 400)
        if isinstance(error, RowError | OptionError):
            return _json({"error": str(error)}, 400)
        message = str(error)
        if not isinstance(error, EdgeuqError):
            message = f"Unexpected {type(error).__name__}: {first_line(error)}."
        self._service.say(f"A request failed. {message}")
        return _json({"error": message}, 500)


def _results(answer: Answer, served: Served) -> bytes:
    """Each result is the line that `score` would write."""
    labels, written = served.plan.bundle.manifest.labels, list[str]()
    form = JsonLines(labels, served.plan.options.top_classes)
    ResultWriter(written.append, form, labels).write(answer.rows, answer.fields)
    results = "".join(written).rstrip("\n").replace("\n", ", ")
    warnings = f', "warnings": {json.dumps(answer.warnings)}' if answer.warnings else ""
    return f'{{"results": [{results}]{warnings}}}\n'.encode(errors="replace")


def _input_layout(served: Served) -> TensorLayout:
    modality = served.plan.engine.modality
    return REQUEST_INPUTS[modality.settings.kind].tensor(modality)


def _version_header(served: Served) -> dict[str, str]:
    return {"edgeuq-version": served.plan.bundle.version}


def _json(document: object, status: int = 200) -> Response:
    return Response(json.dumps(document) + "\n", status, _HEADERS_OF_STATUS.get(status), _JSON)


def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = (
        f"There is no {request.method} {show(request.scope['path'])}. Use POST /predict, or GET "
        "/health, /info, /metrics or /v2."
    )
    response = _json({"error": message}, error.status_code)
    response.headers.update(error.headers or {})
    return response

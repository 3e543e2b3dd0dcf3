"""The server's paths, and how each failure is answered."""

import dataclasses
import json
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from edgeuq.errors import EdgeuqError, OptionError, RowError, first_line
from edgeuq.runtime.promise import promise_of
from edgeuq.serve import admission, costs, inference_protocol, metrics, requests
from edgeuq.serve.access import Access
from edgeuq.serve.admission import Admission, Visit
from edgeuq.serve.inference_protocol import HEADER_LENGTH, MODEL_VERSION
from edgeuq.serve.modalities import REQUEST_INPUTS, TensorLayout
from edgeuq.serve.replies import Reply, result_pieces
from edgeuq.serve.requests import Answer, Asked, Refusal, json_object
from edgeuq.serve.service import Served, Service
from edgeuq.tables import Rows
from edgeuq.tables.table import show
from edgeuq.version import VERSION

_JSON = "application/json"
_EXAMPLE = '{"inputs": [...]}'
_LONGEST_ID = 200
_JSON_START = re.compile(rb"\s*\{")
_HEADERS_OF_STATUS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class Routes:
    def __init__(self, service: Service, access: Access) -> None:
        self._service = service
        self._access = access
        self._admission = Admission()
        service.metrics.queue.set_function(lambda: len(self._admission.visits))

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
                self._access.check(request.headers, needs_token=not is_open)
                return tell(request)
            except Exception as error:
                return self._failure(error)

        return Route(path, endpoint)

    def _scoring(self, path: str, score: Callable[[Request, Visit], Awaitable[Reply]]) -> Route:
        async def endpoint(request: Request) -> Response:
            start, visit = time.perf_counter(), Visit(self._admission, request)
            response: Response | None = None
            try:
                self._access.check(request.headers)
                with visit.scope:
                    response = await score(request, visit)
                if response is None:
                    raise Refusal(429, "The queue is full, and this gave way. Try again shortly.")
            except Exception as error:
                visit.end()
                response = self._failure(error)
            self._service.metrics.count_request(response.status_code, time.perf_counter() - start)
            return response

        return Route(path, endpoint, methods=["POST"])

    async def _predict(self, request: Request, visit: Visit) -> Reply:
        body = await visit.body()
        served, kind = self._service.served, request.headers.get("content-type", "").lower()
        if kind.startswith("multipart/"):
            raise Refusal(415, f"This is a form. Send {_EXAMPLE}, or a file's bytes as the body.")
        # curl calls every body a form unless it is told otherwise, so the type alone cannot say.
        is_json = kind.startswith(_JSON) or _JSON_START.match(body)
        if is_json or not REQUEST_INPUTS[served.plan.engine.modality.settings.kind].takes_files:
            visit.make_room_to_parse(body)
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
        answer = await self._answer(request, visit, asked, served)
        if recorder := self._service.recorder:
            rows = recorder.log.stamped(answer.rows, request.headers.get("x-request-id"))
            answer = Answer(_with_checked_ids(rows), answer.fields, answer.warnings)
        return Reply(visit, result_pieces(answer, served, recorder), _origin_headers(served), _JSON)

    async def _infer(self, request: Request, visit: Visit) -> Reply:
        body = await visit.body()
        served = self._named_model(request)
        head, data = inference_protocol.split_body(body, request.headers.get(HEADER_LENGTH))
        visit.make_room_to_parse(head)
        modality = served.plan.engine.modality
        inference = inference_protocol.read_inference(
            head, data, modality, served.fields, visit.make_room
        )
        answer = await self._answer(request, visit, inference.asked, served)
        if recorder := self._service.recorder:
            name = recorder.log.new_id() if inference.id in (None, "") else str(inference.id)
            rows = _with_checked_ids(recorder.log.stamped(answer.rows, name))
            inference = dataclasses.replace(inference, id=name)
            result_pieces(Answer(rows, answer.fields, ()), served, recorder)
        text, binary = inference_protocol.write_inference(inference, answer, served.name)
        headers = _origin_headers(served)
        if binary:
            headers[HEADER_LENGTH] = str(sum(map(len, text)))
        return Reply(visit, text + binary, headers, "application/octet-stream" if binary else _JSON)

    async def _answer(self, request: Request, visit: Visit, asked: Asked, served: Served) -> Answer:
        visit.make_room_to_answer(len(asked.inputs), served.bytes_a_row)
        return await self._service.batcher.answer(asked, served.plan, request.state.is_gone)

    def _health(self, request: Request) -> Response:
        """The cause of a failure names paths, so only `/info` gives it."""
        service, status = self._service, "stale" if self._service.reload_error else "ok"
        health = {"status": status, "version": service.served.plan.bundle.version}
        if service.recorder:
            health["log"] = "failing" if service.recorder.error else "ok"
        return _json(health)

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
                "promise": promise_of(plan),
                "limits": _limits(),
                "reload_error": self._service.reload_error,
                "log_error": self._service.recorder and self._service.recorder.error,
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


def _limits() -> dict[str, Any]:
    return {
        "request_bytes": admission.MOST_BYTES,
        "request_rows": requests.MOST_ROWS,
        "request_parsed_bytes": admission.MOST_PARSED_BYTES,
        "request_pixels_or_samples": costs.MOST_IN_ALL,
        "answer_bytes": admission.MOST_ANSWER_BYTES,
        "text_bytes": costs.MOST_TEXT_BYTES,
        "picture_pixels": costs.MOST_PIXELS,
        "clip_samples": costs.MOST_SAMPLES,
        "queue_requests": admission.QUEUE_REQUESTS,
        "queue_bytes": admission.QUEUE_BYTES,
        "queue_parsed_bytes": admission.QUEUE_PARSED_BYTES,
    }


def _with_checked_ids(rows: Rows) -> Rows:
    for name in rows.kept["id"]:
        if type(name) not in (str, int) or len(str(name)) > _LONGEST_ID:
            raise Refusal(
                400,
                f"{show(name)} is no id. Send a whole number, or a text of at most {_LONGEST_ID} "
                "characters.",
            )
    return rows


def _input_layout(served: Served) -> TensorLayout:
    modality = served.plan.engine.modality
    return REQUEST_INPUTS[modality.settings.kind].tensor(modality)


def _origin_headers(served: Served) -> dict[str, str]:
    origin = {"version": served.plan.bundle.version, **served.plan.origin}
    return {f"edgeuq-{name}": text for name, text in origin.items()}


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

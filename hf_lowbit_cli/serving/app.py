"""The routes. One that the model cannot serve says so."""

import dataclasses
import functools
import json
import reprlib
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from hf_lowbit_cli.serving import completions, decisions, encoders, responses, transcriptions
from hf_lowbit_cli.serving.answers import Answerer
from hf_lowbit_cli.serving.errors import ApiError
from hf_lowbit_cli.serving.events import Events, EventStream
from hf_lowbit_cli.serving.fields import Fields
from hf_lowbit_cli.serving.gate import Gate
from hf_lowbit_cli.serving.worker import Worker

Handler = Callable[[dict[str, Any]], Awaitable[Response]]
UPLOAD_ROUTE = "/v1/audio/transcriptions"
ROUTES = {
    "/v1/chat/completions": completions.CHAT,
    "/v1/completions": completions.COMPLETION,
    "/v1/responses": responses.RESPONSE,
    "/v1/systemone": decisions.DECISION,
    "/v1/embeddings": encoders.EMBEDDING,
    "/v1/rerank": encoders.RERANK,
    UPLOAD_ROUTE: transcriptions.TRANSCRIPTION,
    "/load_model": Fields(None, "", {}, required=("model",)),
}


@dataclasses.dataclass(frozen=True)
class Served:
    name: str
    worker: Worker
    model: Answerer | encoders.Encoder | transcriptions.Listener

    def handlers(self) -> dict[str, Handler]:
        name, model = self.name, self.model
        if isinstance(model, transcriptions.Listener):
            return {UPLOAD_ROUTE: model.transcribe}
        if isinstance(model, encoders.Encoder):
            embedding = {"/v1/embeddings": functools.partial(model.embed, name)} if model.embeds else {}
            return {**embedding, "/v1/rerank": functools.partial(model.rerank, name)}
        routes = {"chat/completions": completions.chat, "completions": completions.completion}
        routes |= {"responses": responses.respond, "systemone": decisions.decide}
        return {f"/v1/{route}": functools.partial(handler, model, name) for route, handler in routes.items()}

    def check_name(self, named: str) -> None:
        if named != self.name:
            message = f"this server has only the model {self.name!r}, not {reprlib.repr(named)}"
            raise ApiError("model", message, code="model_not_found")


def _not_a_number(word: str) -> None:
    raise ValueError(f"{word} is no JSON number")


async def _body(request: Request) -> Any:
    if request.url.path == UPLOAD_ROUTE:
        async with request.form(max_files=1, max_fields=32) as form:
            return await transcriptions.form_fields(form)
    # A web page can post any other type to this machine without the browser's asking first.
    if not request.headers.get("content-type", "").lower().startswith("application/json"):
        raise ApiError(None, "send the header `Content-Type: application/json`")
    try:
        body = json.loads(await request.body(), parse_constant=_not_a_number)
        json.dumps(body, ensure_ascii=False).encode()  # half a surrogate pair is no text
    except (ValueError, RecursionError) as error:
        raise ApiError(None, f"the request is not valid JSON: {error}") from None
    return body


def application(served: Served, api_key: str | None, most_requests: int) -> FastAPI:
    app, handlers, metrics = FastAPI(title="hf-lowbit"), served.handlers(), served.worker.metrics
    own_routes = ", ".join(handlers)
    owner = served.name.partition("/")[0] if served.name.count("/") == 1 else ""
    card = {"id": served.name, "object": "model", "created": 0, "owned_by": owner, "status": {"value": "loaded"}}

    async def loaded() -> Events:
        yield {"status": "ready", "model": served.name, "cached": True}

    async def load_model(fields: dict[str, Any]) -> Response:
        return EventStream(loaded())

    async def post(request: Request) -> Response:
        if (handler := handlers.get(route := request.url.path)) is None:
            raise ApiError("model", f"{served.name} cannot serve {route}, only {own_routes}")
        fields = ROUTES[route].checked(await _body(request))
        served.check_name(fields.get("model", served.name))
        return await handler(fields)

    # `transformers chat` asks for these two. The model is always loaded.
    handlers["/load_model"] = load_model
    app.post("/reset")(health)
    for route in ROUTES:
        app.post(route, name=route)(post)
    app.get("/health")(health)

    @app.get("/v1/models")
    @app.options("/v1/models", include_in_schema=False)
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        served.check_name(name)
        return JSONResponse(card)

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def in_openai_s_shape(request: Request, error: HTTPException) -> Response:
        return JSONResponse(ApiError(None, error.detail, error.status_code).body(), error.status_code, error.headers)

    app.add_middleware(Gate, api_key=api_key, most_requests=most_requests, metrics=metrics)
    return app


async def health() -> Response:
    return JSONResponse({"status": "ok"})

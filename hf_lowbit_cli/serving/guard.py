"""The ASGI application that clients reach. It passes on to Transformers' only what it has checked."""

import json
from typing import Any

from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hf_lowbit_cli.serving.requests import Rules

GENERATING_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
UPLOAD_ROUTE = "/v1/audio/transcriptions"
CHECKED_ROUTES = (*GENERATING_ROUTES, UPLOAD_ROUTE, "/v1/systemone", "/load_model")
PLAIN_ROUTES = ("/health", "/docs", "/redoc", "/openapi.json")


class Guard:
    def __init__(self, app: ASGIApp, rules: Rules) -> None:
        self.app, self.rules = app, rules
        owner = rules.model.partition("/")[0] if rules.model.count("/") == 1 else ""
        model = {"id": rules.model, "object": "model", "created": 0, "owned_by": owner, "status": {"value": "loaded"}}
        # An older server would list every model in the Hub's cache, and unload ours.
        self.answers: dict[str, Any] = {"/v1/models": {"object": "list", "data": [model]}, "/reset": {"status": "ok"}}

    async def checked_body(self, request: Request, route: str) -> bytes:
        raw = await request.body()
        if route != UPLOAD_ROUTE:
            return json.dumps(self.rules.checked(json.loads(raw), route in GENERATING_ROUTES)).encode()
        async with request.form() as form:
            for model in form.getlist("model"):
                self.rules.check_model(model)
            for file in form.getlist("file"):
                self.rules.check_upload(file.size or 0 if isinstance(file, UploadFile) else 0)
        return raw

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or (route := scope["path"].rstrip("/")) in PLAIN_ROUTES:
            return await self.app(scope, receive, send)
        if route in self.answers:
            return await JSONResponse(self.answers[route])(scope, receive, send)
        if scope["type"] != "http" or route not in CHECKED_ROUTES:
            return await JSONResponse({"detail": "Not Found"}, 404)(scope, receive, send)
        try:
            body = await self.checked_body(Request(scope, receive), route)
        except ClientDisconnect:
            return None
        except Exception as error:  # what cannot be checked is refused too
            return await JSONResponse({"detail": str(error)}, 400)(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_checked() -> Message:
            return unread.pop() if unread else await receive()

        headers = [header for header in scope["headers"] if header[0] != b"content-length"]
        headers.append((b"content-length", b"%d" % len(body)))
        return await self.app({**scope, "headers": headers}, receive_checked, send)

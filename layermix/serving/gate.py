"""What every request passes before it is parsed: the key, the queue and the size of its body."""

import asyncio
import logging
import secrets
import time
import traceback

from fastapi import HTTPException, Request
from fastapi.responses import Response
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from layermix.serving.metrics import Metrics
from layermix.serving.schema import reply
from layermix.serving.settings import KEY_VARIABLE, Limits, is_loopback

PUBLIC = {"/", "/health", "/docs", "/openapi.json"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
CLIENT_LEFT = 499

log = logging.getLogger(__name__)


def refusal(status: int, detail: str) -> Response:
    return reply({"detail": detail}, status, HEADERS.get(status))


class Gate:
    """An ASGI app around another.

    Attributes:
        closing: Whether the server is shutting down, and serves only the streams that are open.
    """

    def __init__(self, app: ASGIApp, limits: Limits, api_key: str | None, metrics: Metrics) -> None:
        self._app, self._limits, self._metrics = app, limits, metrics
        self._authorization = api_key and f"Bearer {api_key}".encode()
        self._queued = 0
        self.closing = False
        metrics.queued.set_function(lambda: self._queued)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, start, status = Request(scope, receive), time.perf_counter(), 0

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._admit(request)
            if request.method == "POST":
                await self._queue(request, noting)
            else:
                await self._app(scope, receive, noting)
        except HTTPException as error:
            await refusal(error.status_code, error.detail)(scope, receive, noting)
        except ClientDisconnect:
            status = CLIENT_LEFT
        except Exception as error:
            # The error's own message may quote a user's text.
            frames = "".join(traceback.format_tb(error.__traceback__))
            log.error("A request failed with %s:\n%s", type(error).__name__, frames)
        route = getattr(scope.get("route"), "path", "none")
        self._metrics.requests.labels(route, status).inc()
        self._metrics.seconds.labels(route).observe(time.perf_counter() - start)

    def _admit(self, request: Request) -> None:
        path = request.scope["path"]
        if not self._authorization:
            # A web page can point a name of its own at this machine.
            if not _names_loopback(request):
                raise HTTPException(403, f"Ask for localhost, or serve with {KEY_VARIABLE} set.")
        elif path not in PUBLIC:
            given = request.headers.get("authorization", "").encode("latin-1")
            if not secrets.compare_digest(given, self._authorization):
                raise HTTPException(401, "Send the API key as `Authorization: Bearer KEY`.")
        if self.closing and not path.startswith(("/streams/", "/metrics")):
            raise HTTPException(503, "The server is shutting down.")

    async def _queue(self, request: Request, send: Send) -> None:
        if self._queued >= self._limits.queue:
            raise HTTPException(429, f"{self._queued} requests are under way. Try again shortly.")
        self._queued += 1
        try:
            unread = [{"type": "http.request", "body": await self._body(request)}]

            async def receive() -> Message:
                return unread.pop() if unread else await request.receive()

            await self._app(request.scope, receive, send)
        finally:
            self._queued -= 1

    async def _body(self, request: Request) -> bytes:
        limit, body = self._limits.body_bytes, bytearray()
        too_large = f"A request takes {limit} bytes at most."
        if int(request.headers.get("content-length", 0)) > limit:
            raise HTTPException(413, too_large)
        try:
            async with asyncio.timeout(self._limits.idle_seconds):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > limit:
                        raise HTTPException(413, too_large)
        except TimeoutError:
            raise HTTPException(408, "The request's body did not arrive in time.") from None
        return bytes(body)


def _names_loopback(request: Request) -> bool:
    try:
        return is_loopback(request.url.hostname or "")
    except ValueError:
        return False

"""The routes."""

import asyncio
from collections.abc import Awaitable, Sequence
from importlib import metadata, resources
from typing import Annotated, Any

from fastapi import APIRouter, Body, FastAPI, HTTPException, Request, Security
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, Response
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect

from layermix.core.errors import InputError
from layermix.core.rows import Row
from layermix.serving import schema
from layermix.serving.gate import refusal
from layermix.serving.metrics import Metrics
from layermix.serving.settings import Limits
from layermix.serving.streams import Streams
from layermix.serving.worker import Worker
from layermix.sources.arguments import rows_from


def make_app(
    workers: Sequence[Worker], streams: Streams, limits: Limits, metrics: Metrics, needs_key: bool
) -> FastAPI:
    detector = workers[0].detector
    page = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    app = FastAPI(title="layermix", version=metadata.version("layermix"), redoc_url=None)
    app.add_exception_handler(InputError, lambda _, error: refusal(422, str(error)))
    app.add_exception_handler(RequestValidationError, _invalid)
    app.add_exception_handler(HTTPException, _refused)
    app.add_exception_handler(Exception, lambda *_: refusal(500, "The server failed."))
    # The gate checks the key. This tells the docs of it.
    api = APIRouter(dependencies=[Security(HTTPBearer(auto_error=False))] if needs_key else [])

    def least_busy() -> Worker:
        return min(workers, key=lambda one: (len(one.pending), len(streams.on(one))))

    @api.post("/score", response_model=schema.Result | list[schema.Result])
    async def score(body: Annotated[schema.Rows, Body()], request: Request) -> Response:
        """Judge one row, or a list of rows."""
        given = body if isinstance(body, list) else [body]
        if len(given) > limits.rows:
            raise HTTPException(413, f"A request takes {limits.rows} rows at most.")
        rows = rows_from([_row(one, one.response) for one in given])
        detector.require_fields(rows)
        found = await _while_connected(request, asyncio.wrap_future(least_busy().score(rows)))
        metrics.count(found)
        return schema.reply(found if isinstance(body, list) else found[0])

    @api.post("/streams", response_model=schema.Opened)
    async def open_stream(body: schema.Question, request: Request) -> Response:
        """Read a prompt and its context, while the answer is still to be written."""
        opened = await _while_connected(request, streams.open(least_busy(), _row(body)))
        return schema.reply({"id": opened})

    @api.post("/streams/{id}", response_model=schema.Result | schema.Marks)
    async def feed_stream(id: str, body: schema.Piece) -> Response:
        """Add a piece. The reply has the spans that are settled or, with `finish`, the result."""
        found = await streams.feed(id, body.text, body.finish)
        metrics.count([found] if body.finish else [])
        return schema.reply(found)

    @api.delete("/streams/{id}", status_code=204)
    async def drop_stream(id: str) -> None:
        """Give up a stream."""
        streams.close(id)

    @api.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        """Counts and timings, in Prometheus's text format."""
        sizes = (one.prefixes.size + sum(streams.on(one).values()) for one in workers)
        metrics.kept_bytes.set(sum(sizes))
        metrics.streams.set(len(streams))
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> schema.Health:
        """It answers once the model is loaded, and gives 503 while the server shuts down."""
        return schema.Health(
            status="ok",
            threshold=detector.threshold,
            locates=detector.locates,
            marks_checked=not detector.marker or detector.marker.checked,
            required=list(detector.origin.fields),
            needs_key=needs_key,
        )

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return HTMLResponse(page)

    app.include_router(api)
    return app


def _row(given: schema.Question, response: str = "") -> Row:
    """As it was sent: `rows_from` and `watch` check it, and turn its parts into text."""
    prompt: Any = "" if given.prompt is None else given.prompt
    context: Any = given.context
    return Row(prompt, response, context)


async def _while_connected[T](request: Request, work: Awaitable[T]) -> T:
    """The work's result. It is cancelled if the client leaves first."""
    task, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        leaving.cancel()


async def _invalid(_: Request, error: Any) -> Response:
    """Says where the first fault is, and not what stands there."""
    first = error.errors()[0]
    place = ".".join(map(str, first["loc"][:4]))
    return refusal(422, f"{place}: {first['msg']}. Send application/json, as /docs describes it.")


async def _refused(_: Request, error: Any) -> Response:
    return refusal(error.status_code, error.detail)

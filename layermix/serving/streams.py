"""The open streams, within their limits. Only the event loop's thread calls them."""

import asyncio
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fastapi import HTTPException

from layermix.core.rows import Row
from layermix.detection.stream import Stream
from layermix.serving import schema
from layermix.serving.settings import Limits
from layermix.serving.worker import Worker


@dataclass
class _Open:
    worker: Worker
    stream: Stream = field(init=False)
    size: int = 0
    text_bytes: int = 0
    calls: int = 0
    last_used: float = 0.0


class Streams:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._open: dict[str, _Open] = {}

    def __len__(self) -> int:
        return len(self._open)

    def on(self, worker: Worker) -> dict[str, int]:
        """The bytes of each of its streams."""
        return {id: own.size for id, own in self._open.items() if own.worker is worker}

    async def open(self, worker: Worker, row: Row) -> str:
        """Read the prompt and the context, and give the new stream's id."""
        if len(self) >= self._limits.streams:
            raise HTTPException(429, f"{len(self)} streams are open. Try again shortly.")
        id = secrets.token_urlsafe(16)
        own = self._open[id] = _Open(worker)

        def start() -> None:
            own.stream = worker.detector.watch([row], prefixes=worker.prefixes)

        await self._run(id, start)
        return id

    async def feed(self, id: str, text: str, finish: bool) -> dict[str, Any]:
        own = self._find(id)
        own.text_bytes += len(text.encode(errors="replace"))
        if own.text_bytes > self._limits.body_bytes:
            self.close(id)
            raise HTTPException(413, f"A stream takes {self._limits.body_bytes} bytes at most.")

        def read() -> dict[str, Any]:
            spans = own.stream.feed(text)
            if not finish:
                return schema.marks(spans)
            end = own.stream.finish()
            return schema.result(end.score, end.flagged, end.spans, end.cut)

        return await self._run(id, read, finish)

    def close(self, id: str) -> None:
        self._find(id)
        del self._open[id]

    def expire(self) -> None:
        oldest = time.monotonic() - self._limits.idle_seconds
        for id, own in list(self._open.items()):
            if not own.calls and own.last_used < oldest:
                self.close(id)

    def _find(self, id: str) -> _Open:
        if id not in self._open:
            raise HTTPException(
                404,
                "There is no such stream. It has finished, was silent for too long, or took too "
                "much memory. Send the whole answer to /score.",
            )
        return self._open[id]

    async def _run[T](self, id: str, work: Callable[[], T], is_last: bool = False) -> T:
        """A stream whose work fails or is cancelled is closed: its text is then in doubt."""
        own, goes_on = self._open[id], False
        own.calls += 1
        try:
            result, own.size = await asyncio.wrap_future(
                own.worker.call(lambda: (work(), own.stream.size))
            )
            goes_on = not is_last
        finally:
            own.calls -= 1
            own.last_used = time.monotonic()
            if not goes_on:
                self._open.pop(id, None)
        sizes = self.on(own.worker)
        while sum(sizes.values()) > self._limits.stream_bytes:
            largest = max(sizes, key=sizes.__getitem__)
            del self._open[largest], sizes[largest]
            if largest == id:
                raise HTTPException(
                    413, "This stream takes too much memory. Send the whole answer to /score."
                )
        return result

"""Putting the parts together under uvicorn, and shutting down without losing an answer."""

from collections.abc import Sequence
from socket import socket
from types import FrameType

import uvicorn

from layermix.detection.detector import Detector
from layermix.serving.app import make_app
from layermix.serving.gate import Gate
from layermix.serving.metrics import Metrics
from layermix.serving.settings import Limits
from layermix.serving.streams import Streams
from layermix.serving.worker import Worker


class Server(uvicorn.Server):
    """Making one loads the models. There is a worker for each of `detectors`."""

    def __init__(self, detectors: Sequence[Detector], limits: Limits, api_key: str | None) -> None:
        metrics = Metrics()
        self.workers = [Worker(one, limits.context_bytes, metrics) for one in detectors]
        self.streams = Streams(limits)
        app = make_app(self.workers, self.streams, limits, metrics, bool(api_key))
        self.gate = Gate(app, limits, api_key, metrics)
        # The access log would show whatever a client puts in its address.
        config = uvicorn.Config(
            self.gate, ws="none", lifespan="off", log_config=None, access_log=False
        )
        super().__init__(config)

    def run(self, sockets: list[socket] | None = None) -> None:
        try:
            super().run(sockets)
        finally:
            for worker in self.workers:
                worker.close()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal lets requests and streams finish. A second does not wait for them."""
        self.force_exit = self.should_exit = self.gate.closing
        self.gate.closing = True

    async def on_tick(self, counter: int) -> bool:
        """Ten times a second. Returns whether to stop listening."""
        self.streams.expire()
        return await super().on_tick(counter) or (self.gate.closing and not self.streams)

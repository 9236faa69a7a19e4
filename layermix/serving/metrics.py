"""What Prometheus is told. No label holds anything that a client chose."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SECONDS = 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, namespace="layermix", registry=self.registry)
        gauge = partial(Gauge, namespace="layermix", registry=self.registry)
        histogram = partial(Histogram, namespace="layermix", registry=self.registry)
        self.requests = counter("requests", "Requests that have ended.", ["route", "status"])
        self.seconds = histogram("request_seconds", "Their time.", ["route"], buckets=SECONDS)
        self.answers = counter("answers", "Answers judged, streams included.", ["flagged"])
        self.unfamiliar = counter("unfamiliar", "Rows of /score far from the training rows.")
        self.batch_rows = histogram("batch_rows", "Rows at once.", buckets=[1, 4, 16, 64, 256])
        self.queued = gauge("queued", "Requests under way.")
        self.streams = gauge("streams", "Open streams.")
        self.kept_bytes = gauge("kept_bytes", "Held for recent contexts and open streams.")

    def count(self, results: Iterable[dict[str, Any]]) -> None:
        for result in results:
            self.answers.labels(str(result["flagged"]).lower()).inc()

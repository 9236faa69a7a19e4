"""One device's thread, which reads the requests that are waiting as one batch."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from layermix.core.rows import Row
from layermix.detection.detector import Detector
from layermix.llm.attention import Prefixes
from layermix.serving import schema
from layermix.serving.metrics import Metrics

PASSES, TOKEN_CHARACTERS = 4, 4  # a batch is a few forward passes, so no stream waits long
PAUSE_SECONDS, MOST_PAUSES = 0.002, 25
KEPT_CHARACTERS = 500  # a shorter prompt and context are read again faster than they are found


class _Request(NamedTuple):
    rows: Sequence[Row]
    future: Future[list[dict[str, Any]]]


class Worker:
    """Runs all that touches its detector, in the order of arrival.

    Attributes:
        prefixes: The keys and values of recent contexts, for its requests and streams alike.
        pending: What it has been given and has not finished.
    """

    def __init__(self, detector: Detector, context_bytes: float, metrics: Metrics) -> None:
        self.detector, self._metrics = detector, metrics
        self.prefixes = Prefixes(context_bytes)
        self.pending: set[Future[Any]] = set()
        self._waiting: deque[_Request] = deque()
        self._thread = ThreadPoolExecutor(1, "layermix-worker")
        # The first pass is slow, and shows any fault of the model before a client can. It also
        # loads the model, which only this thread may do: see `serve`.
        self.call(lambda: detector.assess([Row("Who?", "She.", "She did.")])).result()
        self._batch_characters = PASSES * TOKEN_CHARACTERS * detector.model.extractor.batch_tokens

    def call[T](self, work: Callable[[], T]) -> Future[T]:
        return self._counted(self._thread.submit(work))

    def score(self, rows: Sequence[Row]) -> Future[list[dict[str, Any]]]:
        """Each row's result. If the future is cancelled in time, the rows are never read."""
        request = _Request(rows, self._counted(Future()))
        self._waiting.append(request)
        self._thread.submit(self._next_batch)
        return request.future

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _counted[T](self, future: Future[T]) -> Future[T]:
        self.pending.add(future)
        future.add_done_callback(self.pending.discard)
        return future

    def _next_batch(self) -> None:
        # Clients that were answered together come back together: let the rest of them arrive.
        seen = 0
        for _ in range(MOST_PAUSES):
            if seen == len(self._waiting):
                break
            seen = len(self._waiting)
            time.sleep(PAUSE_SECONDS)
        batch, room = [], self._batch_characters
        while self._waiting and room > 0:
            request = self._waiting.popleft()
            if request.future.set_running_or_notify_cancel():
                batch.append(request)
                room -= sum(_lead_length(row) + len(row.response) for row in request.rows)
        if batch:
            self._answer(batch)

    def _answer(self, batch: list[_Request]) -> None:
        """A batch that fails is halved, until the fault is one request's alone."""
        try:
            results = self._results([row for request in batch for row in request.rows])
        except Exception as error:
            if len(batch) == 1:
                return batch[0].future.set_exception(error)
        else:
            for rows, future in batch:
                future.set_result(results[: len(rows)])
                del results[: len(rows)]
            return None
        self._answer(batch[: len(batch) // 2])
        return self._answer(batch[len(batch) // 2 :])

    def _results(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        is_worth_keeping = any(_lead_length(row) >= KEPT_CHARACTERS for row in rows)
        found = self.detector.assess(rows, self.prefixes if is_worth_keeping else None)
        self._metrics.batch_rows.observe(len(rows))
        self._metrics.unfamiliar.inc(int(found.unfamiliar.sum()))
        return schema.results(found, self.detector.flags(found.scores))


def _lead_length(row: Row) -> int:
    return len(row.question) + len(row.context)

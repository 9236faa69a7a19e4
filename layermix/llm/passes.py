"""Running many batches through a model."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from layermix.core.rows import Row
from layermix.core.sites import FROM_ATTENTION, Site
from layermix.datamodules.units import Units
from layermix.llm.attention import Prefixes
from layermix.llm.extractor import Extractor
from layermix.llm.memory import unless_out_of_memory
from layermix.llm.packing import Pack, halve, rows_of, size_of
from layermix.llm.tokens import TextEncoder, Tokens

log = logging.getLogger(__name__)


def tokenise(encoder: TextEncoder, rows: Sequence[Row]) -> list[Tokens]:
    """A sentence is a prefix of its whole row, so packing computes all of them in one pass."""
    wholes = list(dict.fromkeys(row.part_of[0] if row.part_of else row for row in rows))
    encoded = dict(zip(wholes, encoder.encode(wholes), strict=True))
    return [
        _part(encoded[row.part_of[0]], *row.part_of[1]) if row.part_of else encoded[row]
        for row in rows
    ]


def _part(row: Tokens, start: int, end: int) -> Tokens:
    """The row up to character `end` of its response, to be read from character `start`."""
    stop = max(1, int(np.searchsorted(row.offsets[:, 0], end)))
    first = min(int(np.searchsorted(row.offsets[:, 1], start, "right")), stop - 1)
    return row._replace(
        ids=row.ids[: row.start + stop],
        start=row.start + first,
        offsets=row.offsets[:stop],
        windows=tuple(_part(window, start, end) for window in row.windows),
    )


def units_of(rows: Sequence[Row], tokens: Sequence[Tokens]) -> Units:
    return Units.of(rows, [row.offsets[row.start - len(row.ids) :] for row in tokens])


def report_long(windowed: int, cut: int, limit: int) -> None:
    if windowed:
        log.info(
            "%d rows are over %d tokens, so their contexts are read in windows.", windowed, limit
        )
    if cut:
        log.warning(
            "%d truncated: a prompt or a response alone does not fit in %d tokens "
            "(--llm.max_length).",
            cut,
            limit,
        )


def with_windows(tokens: Sequence[Tokens]) -> tuple[list[Tokens], np.ndarray]:
    """The rows and then their other windows, with the row that each of them belongs to."""
    more = [(row, window) for row, own in enumerate(tokens) for window in own.windows]
    owners = np.array([*range(len(tokens)), *(row for row, _ in more)], dtype=np.int64)
    return [*tokens, *(window for _, window in more)], owners


def routing(sites: Sequence[Site], prefixes: Prefixes | None = None) -> bool | None:
    """The `by_row` with which to plan for these sites."""
    return prefixes is not None or any(site.signal in FROM_ATTENTION for site in sites) or None


def read_states(
    extractor: Extractor,
    tokens: Sequence[Tokens],
    batches: Sequence[Sequence[Pack]],
    sites: Sequence[Site],
    progress: str | None = None,
    prefixes: Prefixes | None = None,
) -> Iterator[tuple[list[int], dict[Site, Tensor]]]:
    """Yield each batch's row numbers and its states."""
    compute = partial(extractor.run, tokens, sites=sites, prefixes=prefixes)
    return in_batches(compute, tokens, batches, progress)


def in_batches[T](
    compute: Callable[[Sequence[Pack]], T],
    tokens: Sequence[Tokens],
    batches: Sequence[Sequence[Pack]],
    progress: str | None = None,
) -> Iterator[tuple[list[int], T]]:
    """Yield each batch's row numbers and result. A batch that exhausts memory is halved."""
    pending, total, room = deque(batches), sum(map(size_of, batches)), float("inf")
    with tqdm(
        desc=progress,
        total=total,
        unit="token",
        unit_scale=True,
        mininterval=1,
        disable=not progress,
    ) as bar:
        while pending:
            batch = pending.popleft()
            rows, size = rows_of(batch), size_of(batch)
            if size <= room or len(rows) == 1:
                result = unless_out_of_memory(partial(compute, batch), len(rows))
                if result is not None:
                    yield rows, result
                    bar.update(size)
                    continue
                room = 0.75 * size
            pending.extendleft(reversed(halve(tokens, batch)))

"""Filling the cache with whatever rows it lacks."""

import logging
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from layermix.core.errors import InputError
from layermix.core.files import format_bytes
from layermix.core.processes import Processes
from layermix.core.sites import Site
from layermix.datamodules.activations import Activations
from layermix.datamodules.cache import ActivationCache
from layermix.llm.extractor import Extractor
from layermix.llm.model import LanguageModel
from layermix.llm.packing import Pack, rows_of
from layermix.llm.tokens import Tokens

# A shard closes at either limit, which bounds both the memory held and the work that a crash loses.
SHARD_BYTES = 2**28
SHARD_SECONDS = 60

log = logging.getLogger(__name__)


def extract_cached(
    model: LanguageModel, tokens: Sequence[Tokens], cache: ActivationCache, processes: Processes
) -> Activations:
    """Every row's states at every site. The weights load only if some row is not cached."""
    keys, sites = [row.key() for row in tokens], model.sites
    missing = find_missing(cache, keys, sites, processes)
    if not missing.any():
        log.info("All %d rows are cached in %s", len(keys), cache.folder)
        return cache.open(keys, sites)

    distinct = distinct_rows(keys)
    _announce(model, int(missing[distinct].sum()), cache)
    batches = processes.share(plan_missing(model.extractor, tokens, distinct, missing))
    for rows, hidden in in_shards(model.run(tokens, batches, sites, processes.is_first)):
        cache.write([keys[row] for row in rows], sites, hidden)
    processes.wait()
    return cache.open(keys, sites)


def find_missing(
    cache: ActivationCache, keys: Sequence[bytes], sites: Sequence[Site], processes: Processes
) -> np.ndarray:
    # One rank decides, because the others would see the shards that faster ones have written.
    return processes.on_first(lambda: cache.missing(keys, sites))


def distinct_rows(keys: Sequence[bytes]) -> list[int]:
    return sorted({key: row for row, key in reversed(list(enumerate(keys)))}.values())


def in_shards(results: Iterable[tuple[list[int], Tensor]]) -> Iterator[tuple[list[int], Tensor]]:
    """Join batches of (row, site, width) into shards of (site, row, width)."""
    rows: list[int] = []
    held: list[Tensor] = []
    opened = time.monotonic()
    for batch, hidden in results:
        rows += batch
        held.append(hidden.transpose(0, 1))
        if len(rows) * hidden[0].nbytes >= SHARD_BYTES or time.monotonic() - opened > SHARD_SECONDS:
            yield rows, torch.cat(held, dim=1).contiguous()
            rows, held, opened = [], [], time.monotonic()
    if held:
        yield rows, torch.cat(held, dim=1).contiguous()


def plan_missing(
    extractor: Extractor, tokens: Sequence[Tokens], rows: list[int], missing: np.ndarray
) -> list[list[Pack]]:
    """Batches for the missing rows.

    Half-precision states depend slightly on their batch, so all rows are planned first and a
    resumed run computes what the first would have. Rows added among cached ones are planned
    apart, and cost only themselves.
    """
    whole, scattered = [], []
    for batch in extractor.plan(tokens, rows):
        needed = [row for row in rows_of(batch) if missing[row]]
        if len(needed) == len(rows_of(batch)):
            whole.append(batch)
        else:
            scattered += needed
    return whole + extractor.plan(tokens, scattered)


def _announce(model: LanguageModel, rows: int, cache: ActivationCache) -> None:
    size = rows * len(model.sites) * model.width * model.dtype.itemsize
    cache.folder.parent.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(cache.folder.parent).free
    if size > free:
        raise InputError(
            f"The activations need {format_bytes(size)}, and {cache.folder.parent} has "
            f"{format_bytes(free)} free. Use another --cache_dir, --data.limit or "
            "--llm.poolings [last], or make room with `layermix cache remove`."
        )
    log.info(
        "Extracting %d rows with %s (%s, %s, %s format): %s of disk in %s",
        rows,
        model.name,
        model.device,
        model.origin.dtype,
        model.origin.format,
        format_bytes(size),
        cache.folder,
    )

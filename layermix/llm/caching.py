"""Filling the cache with whatever rows it lacks."""

import logging
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from layermix.core.errors import InputError
from layermix.core.files import format_bytes
from layermix.core.processes import Processes
from layermix.core.sites import FROM_ATTENTION, Site
from layermix.datamodules.activations import Activations
from layermix.datamodules.cache import ActivationCache, shelf_of
from layermix.llm.model import LanguageModel
from layermix.llm.packing import Pack, response_start, rows_of
from layermix.llm.passes import read_states, routing, with_windows
from layermix.llm.signals import width_of
from layermix.llm.tokens import Tokens

# A shard closes at either limit, which bounds both the memory held and the work that a crash loses.
SHARD_BYTES = 2**28
SHARD_SECONDS = 60


log = logging.getLogger(__name__)


class Extraction:
    """The states of some rows, from the cache under `root` or else from the model."""

    def __init__(self, model: LanguageModel, tokens: Sequence[Tokens], root: Path) -> None:
        self.model, self.root, self.count = model, root, len(tokens)
        self.tokens, self.owners = with_windows(tokens)

    def fill(self, sites: Sequence[Site], processes: Processes) -> None:
        """One pass for all `sites`. The weights load only if some row is not cached."""
        shelves: dict[str, list[Site]] = defaultdict(list)
        for site in dict.fromkeys(sites):
            shelves[shelf_of(site)].append(site)
        keys = {name: self._keys(own[0]) for name, own in shelves.items()}
        # One process decides, since the others would see the shards that faster ones have written.
        lacks = processes.on_first(
            lambda: {n: self._cache(n).missing(keys[n], own) for n, own in shelves.items()}
        )
        shelves = {name: own for name, own in shelves.items() if lacks[name].any()}
        if shelves:
            missing = np.any([lacks[name] for name in shelves], axis=0)
            processes.each(partial(self._extract, shelves, keys, missing, processes))
        else:
            log.info("All %d rows are cached in %s", self.count, self._cache("").folder)

    def _extract(
        self,
        shelves: dict[str, list[Site]],
        keys: dict[str, list[bytes]],
        missing: np.ndarray,
        processes: Processes,
    ) -> None:
        """Compute and store this process's share of the `missing` rows."""
        sites = [site for own in shelves.values() for site in own]
        by_row = zip(*(keys[name] for name in shelves), strict=True)
        distinct = distinct_rows([b"".join(own) for own in by_row])
        self._announce([row for row in distinct if missing[row]], sites)
        extractor = self.model.extractor
        plan = partial(extractor.plan, self.tokens, by_row=routing(sites))
        batches = processes.share(plan_missing(plan, distinct, missing))
        progress = "Extracting" if processes.is_first else None
        states = read_states(extractor, self.tokens, batches, sites, progress)
        for rows, held in in_shards(states):
            for name, own in shelves.items():
                counts = [self._units(row, own[0]) for row in rows if own[0].pooling == "tokens"]
                hidden = torch.stack([held.pop(site) for site in own])
                self._cache(name).write([keys[name][row] for row in rows], own, hidden, counts)

    def open(self, sites: Sequence[Site]) -> Activations:
        """Sites of one shelf that `fill` has seen to."""
        everything = self._open(sites)
        if len(self.owners) == self.count:
            return everything
        activations = everything.take(np.arange(self.count))
        long, starts = np.unique(self.owners[self.count :], return_index=True)
        others = np.split(np.arange(self.count, len(self.owners)), starts[1:])
        activations.windows = dict(zip(long.tolist(), map(everything.take, others), strict=True))
        return activations

    def _open(self, sites: Sequence[Site]) -> Activations:
        def repair() -> Activations:
            self.fill(sites, Processes(self.model.device))
            self.model.unload()
            return self._open(sites)

        return self._cache(shelf_of(sites[0])).open(self._keys(sites[0]), sites, repair)

    def _cache(self, shelf: str) -> ActivationCache:
        return ActivationCache(self.root, self.model.origin, shelf)

    def _keys(self, site: Site) -> list[bytes]:
        if site.signal not in FROM_ATTENTION:
            return [row.key() for row in self.tokens]
        # These also depend on which tokens are the context.
        places = (f"{[*map(int, row.context)]} {response_start(row)}" for row in self.tokens)
        return [
            xxhash.xxh3_128_digest(row.key() + place.encode())
            for row, place in zip(self.tokens, places, strict=True)
        ]

    def _units(self, row: int, site: Site) -> int:
        return len(self.tokens[row].ids) - self.tokens[row].start if site.pooling == "tokens" else 1

    def _announce(self, rows: Sequence[int], sites: Sequence[Site]) -> None:
        model, config = self.model, self.model.config.get_text_config()
        tokens = sum(self._units(row, Site(0, "tokens")) for row in rows)
        size = model.dtype.itemsize * sum(
            (tokens if site.pooling == "tokens" else len(rows)) * width_of(site, config)
            for site in sites
        )
        self.root.mkdir(parents=True, exist_ok=True)
        if size > (free := shutil.disk_usage(self.root).free):
            raise InputError(
                f"The activations need {format_bytes(size)}, and {self.root} has "
                f"{format_bytes(free)} free. Use another --cache_dir, --data.limit, --llm.layers "
                "or --llm.poolings [last], or make room with `layermix cache remove`."
            )
        log.info(
            "Extracting %d rows with %s (%s, %s, %s format): %s of disk in %s",
            len(rows),
            model.name,
            model.device,
            model.origin.dtype,
            model.origin.format,
            format_bytes(size),
            self._cache("").folder,
        )


def distinct_rows(keys: Sequence[bytes]) -> list[int]:
    """The first row with each key."""
    first: dict[bytes, int] = {}
    return [row for row, key in enumerate(keys) if first.setdefault(key, row) == row]


def in_shards[Name](
    results: Iterable[tuple[list[int], dict[Name, Tensor]]],
) -> Iterator[tuple[list[int], dict[Name, Tensor]]]:
    """Join the results of batches, on the CPU, until they make a shard."""
    rows: list[int] = []
    held: dict[Name, list[Tensor]] = defaultdict(list)
    size, opened = 0, time.monotonic()
    for batch, found in results:
        rows += batch
        for name, values in found.items():
            held[name].append(values.cpu())
            size += values.nbytes
        if size >= SHARD_BYTES or time.monotonic() - opened > SHARD_SECONDS:
            yield rows, {name: torch.cat(held.pop(name)) for name in list(held)}
            rows, size, opened = [], 0, time.monotonic()
    if rows:
        yield rows, {name: torch.cat(held.pop(name)) for name in list(held)}


def plan_missing(
    plan: Callable[[list[int]], list[list[Pack]]], rows: list[int], missing: np.ndarray
) -> list[list[Pack]]:
    """Batches for the missing rows.

    Half-precision states depend slightly on their batch, so all rows are planned first and a
    resumed run computes what the first would have. Rows added among cached ones are planned
    apart, and cost only themselves.
    """
    whole, scattered = [], []
    for batch in plan(rows):
        needed = [row for row in rows_of(batch) if missing[row]]
        if len(needed) == len(rows_of(batch)):
            whole.append(batch)
        else:
            scattered += needed
    return whole + plan(scattered)

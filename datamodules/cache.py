"""The activation cache: one folder per model and dtype, holding immutable shards of rows.

A row is found by a digest of its tokens, so labels, row order and devices play no part. Shards
appear by rename, so ranks and runs write side by side and a killed run leaves only whole shards.
"""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from layermix.core.errors import check_version
from layermix.core.files import atomically, remove_abandoned
from layermix.core.sites import Origin, Site
from layermix.datamodules.activations import Activations, Block
from layermix.numerics.kernels import raw_bytes

FORMAT_VERSION = 1
MANIFEST = "layermix-cache.json"
ABANDONED_SECONDS = 3600  # no live run takes this long to write a shard

log = logging.getLogger(__name__)


def cache_root(cache_dir: str | Path | None = None) -> Path:
    """`cache_dir`, else $LAYERMIX_CACHE, else the user's cache folder."""
    chosen = cache_dir or os.environ.get("LAYERMIX_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("layermix")


class ActivationCache:
    """The cached rows of one model in one dtype: their states, or else one named `score` each."""

    def __init__(self, root: Path, origin: Origin, score: str = "") -> None:
        self.origin = origin
        key = f"{FORMAT_VERSION} {origin.weights} {origin.dtype}"
        self._manifest = root / xxhash.xxh3_64_hexdigest(key.encode()) / MANIFEST
        self.folder = self._manifest.parent / score
        if self._manifest.exists():
            check_version(
                _about(self._manifest)["format_version"], FORMAT_VERSION, str(self._manifest)
            )
        self._verified: set[tuple[Path, Site]] = set()

    def missing(self, keys: Sequence[bytes], sites: Sequence[Site]) -> np.ndarray:
        """(row,) True where no sound shard holds the row at all of `sites`."""
        return self._locate(keys, sites)[1][:, 0] < 0

    def open(self, keys: Sequence[bytes], sites: Sequence[Site]) -> Activations:
        """Map the rows with these keys, in this order."""
        blocks, places = self._locate(keys, sites)
        if (places < 0).any():
            raise OSError(
                f"Rows are missing from {self.folder} after extraction. Every node must see the "
                "same --cache_dir, and nothing may remove it during a run."
            )
        return Activations(blocks, places, sites, self.origin)

    def write(self, keys: Sequence[bytes], sites: Sequence[Site], hidden: Tensor) -> None:
        """Store (site, row, width) `hidden` as one shard."""
        remove_abandoned(self.folder, ABANDONED_SECONDS)
        if not self._manifest.exists():
            about = {"model": self.origin.model, "dtype": self.origin.dtype}
            with atomically(self._manifest) as partial:
                partial.write_text(json.dumps({"format_version": FORMAT_VERSION, **about}))
        table = torch.frombuffer(bytearray().join(keys), dtype=torch.uint8).view(len(keys), -1)
        metadata = {
            "sites": json.dumps(sites),
            "checksums": json.dumps(
                [_checksum(table, *pair) for pair in zip(sites, hidden, strict=True)]
            ),
        }
        name = xxhash.xxh3_128_hexdigest(metadata["checksums"].encode())
        with atomically(self.folder / f"{name}.safetensors") as partial:
            try:
                save_file({"keys": table, "hidden": hidden}, partial, metadata)
            except SafetensorError as error:
                raise OSError(f"Cannot write to {self.folder}: {error}") from error

    def _locate(
        self, keys: Sequence[bytes], sites: Sequence[Site]
    ) -> tuple[list[Block], np.ndarray]:
        """The shards that hold `keys`, and (row, 2) places in them, -1 for a missing row."""
        blocks: list[Block] = []
        found: dict[bytes, tuple[int, int]] = {}
        wanted = set(keys)
        # Oldest first: when two runs stored a row, every later run reads the same copy.
        for path in sorted(self.folder.glob("*.safetensors"), key=lambda p: (p.stat().st_mtime, p)):
            if not wanted:
                break
            try:
                shard = self._open_shard(path, wanted, sites)
            except (SafetensorError, ValueError, LookupError, TypeError):
                log.warning("Shard %s is damaged; its rows will be extracted again.", path)
                path.unlink(missing_ok=True)
                continue
            if shard:
                block, positions = shard
                found |= {key: (len(blocks), position) for key, position in positions.items()}
                wanted -= positions.keys()
                blocks.append(block)
        return blocks, np.array([found.get(key, (-1, -1)) for key in keys])

    def _open_shard(
        self, path: Path, wanted: set[bytes], sites: Sequence[Site]
    ) -> tuple[Block, dict[bytes, int]] | None:
        """Map a shard that holds `sites` for some wanted rows, and check what will be read."""
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata()
            held = [Site(*site) for site in json.loads(metadata["sites"])]
            table = file.get_tensor("keys")
            stored = map(bytes, table.numpy())
            positions = {key: position for position, key in enumerate(stored) if key in wanted}
            if not positions or not set(sites) <= set(held):
                return None
            hidden = file.get_tensor("hidden")
        checksums = json.loads(metadata["checksums"])
        for site, states, checksum in zip(held, hidden, checksums, strict=True):
            if site in sites and (path, site) not in self._verified:
                if _checksum(table, site, states) != checksum:
                    raise ValueError(f"wrong checksum at {site}")
                self._verified.add((path, site))
        return Block(held, hidden), positions


def _checksum(keys: Tensor, site: Site, states: Tensor) -> str:
    digest = xxhash.xxh3_64(f"{site.layer} {site.pooling} {states.dtype}".encode())
    digest.update(raw_bytes(keys))
    digest.update(raw_bytes(states))
    return digest.hexdigest()


@dataclass(frozen=True)
class CacheEntry:
    """One model's folder in the cache."""

    folder: Path
    model: str
    dtype: str
    rows: int
    size: int


def list_entries(root: Path) -> list[CacheEntry]:
    """The folders under `root` that layermix made. Anything else there is the user's."""
    entries = []
    for manifest in sorted(root.glob(f"*/{MANIFEST}")):
        about, folder = _about(manifest), manifest.parent
        rows = sum(map(_count_rows, folder.glob("*.safetensors")))
        size = sum(file.stat().st_size for file in folder.rglob("*"))
        entries.append(CacheEntry(folder, about["model"], about["dtype"], rows, size))
    return entries


def _about(manifest: Path) -> dict[str, Any]:
    """A damaged manifest costs only the entry's name: shards have checksums of their own."""
    unknown = {"format_version": FORMAT_VERSION, "model": "?", "dtype": "?"}
    try:
        return unknown | json.loads(manifest.read_text())
    except (ValueError, TypeError):
        return unknown


def _count_rows(shard: Path) -> int:
    try:
        with safe_open(shard, framework="numpy") as file:
            return file.get_slice("keys").get_shape()[0]
    except SafetensorError:
        return 0  # a damaged shard must not stand in the way of `cache remove`

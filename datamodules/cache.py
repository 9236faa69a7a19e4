"""The activation cache: one folder per model and dtype, holding immutable shards of rows.

A row is found by a digest of its tokens, so labels, row order and devices play no part. Shards
appear by rename, so ranks and runs write side by side and a killed run leaves only whole shards.
"""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from layermix.core.errors import check_version
from layermix.core.files import atomically, remove_abandoned, scratch
from layermix.core.sites import Origin, Site
from layermix.datamodules.activations import Activations, Block
from layermix.numerics.kernels import raw_bytes

FORMAT_VERSION = 2
MANIFEST = "layermix-cache.json"
ABANDONED_SECONDS = 3600  # no live run takes this long to write a shard

log = logging.getLogger(__name__)


def shelf_of(site: Site) -> str:
    """The subfolder for a site. All sites of a shard have one width, and the same units."""
    parts = ["tokens"] if site.pooling == "tokens" else []
    if site.signal != "output":
        parts.append(site.signal)
    if site.signal == "evidence":  # its width grows with its layer
        parts.append(str(site.layer))
    return "-".join(parts)


class ActivationCache:
    """The cached rows of one model in one dtype, on one `shelf`: a kind of site, or a score."""

    def __init__(self, root: Path, origin: Origin, shelf: str = "") -> None:
        self.origin = origin
        # Formats 1 and 2 share their folders, since a shard of the first is one of the second.
        key = f"1 {origin.weights} {origin.dtype}"
        self._manifest = root / xxhash.xxh3_64_hexdigest(key.encode()) / MANIFEST
        self.folder = self._manifest.parent / shelf
        if self._manifest.exists():
            version = _about(self._manifest)["format_version"]
            check_version(version, FORMAT_VERSION, str(self._manifest))

    def missing(
        self, keys: Sequence[bytes], sites: Sequence[Site], verify: bool = False
    ) -> np.ndarray:
        """(row,) True where no shard, or with `verify` no sound one, has the row at all `sites`."""
        with suppress(OSError):  # a read-only cache is its owner's to tidy
            remove_abandoned(self._manifest.parent, ABANDONED_SECONDS)
        blocks, places = self._locate(keys, sites)
        if verify and not all(b.verify(site) for b in blocks if b.verify for site in sites):
            return self.missing(keys, sites, verify)
        return places[:, 0] < 0

    def open(
        self,
        keys: Sequence[bytes],
        sites: Sequence[Site],
        repair: Callable[[], Activations] | None = None,
    ) -> Activations:
        """Map the rows with these keys. `repair` is called if a shard turns out to be damaged."""
        blocks, places = self._locate(keys, sites)
        if (places < 0).any():
            raise OSError(
                f"Rows are missing from {self.folder} after extraction. Every node must see the "
                "same --cache_dir, and nothing may remove it during a run."
            )
        return Activations(blocks, places, sites, self.origin, repair)

    def write(
        self,
        keys: Sequence[bytes],
        sites: Sequence[Site],
        hidden: Tensor,
        counts: Sequence[int] = (),
    ) -> None:
        """Store (site, unit, width) `hidden` as one shard. Rows have one unit, or `counts`."""
        if not self._manifest.exists() or _about(self._manifest)["format_version"] < FORMAT_VERSION:
            about = {"model": self.origin.model, "dtype": self.origin.dtype}
            with atomically(self._manifest) as temporary:
                temporary.write_text(json.dumps({"format_version": FORMAT_VERSION, **about}))
        index = {
            "keys": torch.frombuffer(bytearray().join(keys), dtype=torch.uint8).view(len(keys), -1)
        }
        if counts:
            index["counts"] = torch.tensor(counts)
        checksums = json.dumps(
            [_checksum(index, *pair) for pair in zip(sites, hidden, strict=True)]
        )
        name = xxhash.xxh3_128_hexdigest(checksums.encode())
        metadata = {"sites": json.dumps(sites), "checksums": checksums}
        # safetensors writes a private temporary file, so it gets a folder that can be cleared.
        with scratch(self.folder) as staging:
            try:
                save_file(index | {"hidden": hidden}, staged := staging / name, metadata)
            except SafetensorError as error:
                raise OSError(f"Cannot write to {self.folder}: {error}") from error
            staged.chmod(staging.stat().st_mode & 0o666)  # as the umask has it
            staged.replace(self.folder / f"{name}.safetensors")

    def _locate(
        self, keys: Sequence[bytes], sites: Sequence[Site]
    ) -> tuple[list[Block], np.ndarray]:
        """The shards that hold `keys`, and (row, 3) places in them, -1 for a missing row."""
        blocks: list[Block] = []
        found: dict[bytes, tuple[int, ...]] = {}
        wanted = set(keys)
        for path in _oldest_first(self.folder):
            if not wanted:
                break
            try:
                shard = _Shard(path)
            except _Damaged:
                _discard(path)
                continue
            except FileNotFoundError:  # another run has just found it damaged
                continue
            if set(sites) <= set(shard.sites) and (places := shard.places(wanted)):
                found |= {key: (len(blocks), *place) for key, place in places.items()}
                wanted -= places.keys()
                blocks.append(Block(shard.sites, shard.hidden, shard.verify))
        return blocks, np.array([found.get(key, (-1, -1, -1)) for key in keys])


def _oldest_first(folder: Path) -> list[Path]:
    """So that when two runs have stored a row, every later run reads the same copy."""
    written = {}
    for path in sorted(folder.glob("*.safetensors")):
        with suppress(FileNotFoundError):
            written[path] = path.stat().st_mtime
    return sorted(written, key=written.__getitem__)


class _Damaged(Exception):
    """The file itself is at fault. No other error may cost a shard."""


class _Shard:
    def __init__(self, path: Path) -> None:
        self.path, self._sound = path, dict[Site, bool]()
        try:
            with safe_open(path, framework="pt") as file:
                metadata, names = file.metadata() or {}, file.keys()
                self.index = {name: file.get_tensor(name) for name in names}
            self.sites = [Site(*site) for site in json.loads(metadata["sites"])]
            self.checksums = json.loads(metadata["checksums"])
            self.hidden = self.index.pop("hidden")
            self.keys = self.index["keys"].numpy()
        except (SafetensorError, json.JSONDecodeError, KeyError) as error:
            raise _Damaged from error

    def places(self, wanted: set[bytes]) -> dict[bytes, tuple[int, int]]:
        """The first unit and the count of units of each wanted row that is here."""
        counts = self.index["counts"].tolist() if "counts" in self.index else [1] * len(self.keys)
        rows = zip(map(bytes, self.keys), accumulate(counts, initial=0), counts, strict=False)
        return {key: (first, count) for key, first, count in rows if key in wanted}

    def verify(self, site: Site) -> bool:
        if site not in self._sound:
            column = self.sites.index(site)
            found = _checksum(self.index, site, self.hidden[column])
            self._sound[site] = found == self.checksums[column]
            if not self._sound[site]:
                _discard(self.path)
        return self._sound[site]


def _discard(shard: Path) -> None:
    log.warning("Shard %s is damaged; its rows will be extracted again.", shard)
    shard.unlink(missing_ok=True)


def _checksum(index: dict[str, Tensor], site: Site, states: Tensor) -> str:
    digest = xxhash.xxh3_64(f"{site.layer} {site.pooling} {states.dtype}".encode())
    for part in (*(index[name] for name in sorted(index)), states):
        digest.update(raw_bytes(part))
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
        rows = len({key for shard in _pooled_shards(folder) for key in _keys_in(shard)})
        size = sum(file.stat().st_size for file in folder.rglob("*"))
        entries.append(CacheEntry(folder, about["model"], about["dtype"], rows, size))
    return entries


def _about(manifest: Path) -> dict[str, Any]:
    """A damaged manifest costs only the entry's name: shards have checksums of their own."""
    unknown = {"format_version": FORMAT_VERSION, "model": "?", "dtype": "?"}
    try:
        return unknown | json.loads(manifest.read_text())
    except ValueError, TypeError:
        return unknown


def _pooled_shards(folder: Path) -> list[Path]:
    """Those whose keys name a row by its tokens alone."""
    return [
        shard for shelf in ("", "heads", "mlp") for shard in (folder / shelf).glob("*.safetensors")
    ]


def _keys_in(shard: Path) -> list[bytes]:
    try:
        with safe_open(shard, framework="numpy") as file:
            return list(map(bytes, file.get_tensor("keys")))
    except SafetensorError:
        return []  # a damaged shard must not stand in the way of `cache remove`

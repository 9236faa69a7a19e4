"""Looking after the activation cache."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from layermix.core.errors import InputError
from layermix.core.files import cache_root, format_bytes
lazy from layermix.datamodules.cache import list_entries


def cache(
    action: str,
    names: Sequence[str] = (),
    /,
    *,
    all: bool = False,
    cache_dir: str | Path | None = None,
) -> str:
    """List or remove cached activations.

    Args:
        action: `list` or `remove`.
        names: What to remove: ids or models, as `list` shows them.
        all: Remove every entry.
        cache_dir: As in `train`.
    """
    if action not in ("list", "remove"):
        raise InputError("Use `layermix cache list`, or `layermix cache remove NAME...`.")
    entries = list_entries(root := cache_root(cache_dir))
    if action == "list":
        lines = [
            f"{e.folder.name}  {e.rows:8}  {format_bytes(e.size):>9}  {e.dtype:8}  {e.model}"
            for e in entries
        ]
        total = f"{format_bytes(sum(entry.size for entry in entries))} in {root}"
        return "\n".join(
            [f"{'ID':16}  {'ROWS':>8}  {'SIZE':>9}  {'DTYPE':8}  MODEL", *lines, total]
        )

    if bool(names) == all:
        raise InputError("Name the entries to remove by id or model, or pass --all.")
    known = {name for entry in entries for name in (entry.folder.name, entry.model)}
    if unknown := set(names) - known:
        raise InputError(f"{root} has no entry {unknown.pop()!r}. See `layermix cache list`.")
    chosen = [entry for entry in entries if all or {entry.folder.name, entry.model} & set(names)]
    for entry in chosen:
        shutil.rmtree(entry.folder)
    return "\n".join(f"Removed {e.folder.name} ({e.model}, {format_bytes(e.size)})" for e in chosen)

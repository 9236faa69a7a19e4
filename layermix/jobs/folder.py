"""Claiming a folder for a run. No run overwrites another."""

import itertools
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from layermix.core.files import remove_abandoned

RESULTS = "results.json"
WORK = "unfinished"


@contextmanager
def claim(requested: Path, identity: str) -> Iterator[Path]:
    """Hold `requested`, or its first numbered sibling that is free or can be resumed.

    A folder can be resumed if an unfinished run with the same `identity` left it, and no live one
    holds it. The run's work folder is removed once it has written its results.
    """
    requested = requested.expanduser()
    if requested.name in ("", ".."):
        requested = requested.resolve()
    siblings = (requested.with_name(f"{requested.name}-{n}") for n in itertools.count(2))
    for folder in itertools.chain([requested], siblings):
        marker = folder / WORK / f"{identity}.run"
        if not _is_open(folder, marker):
            continue
        marker.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(folder / WORK / "lock").acquire(blocking=False)
        except Timeout:
            continue
        with lock:
            if not _is_open(folder, marker):  # another run came and went before the lock was ours
                continue
            marker.touch()
            remove_abandoned(folder)
            yield folder
        if (folder / RESULTS).exists():
            shutil.rmtree(folder / WORK)
        return


def _is_open(folder: Path, marker: Path) -> bool:
    if not folder.is_dir():
        return not folder.exists()
    if marker.exists():
        return not (folder / RESULTS).exists()
    return all(path in (marker.parent, marker.parent / "lock") for path in folder.rglob("*"))

"""Writing one output file from work that takes long and may be killed."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from layermix.core.errors import InputError
from layermix.core.files import Journal


def require_new(output: Path) -> None:
    if output.exists():
        raise InputError(f"--output {output} exists already. Remove it, or name another file.")


@contextmanager
def journal_for(output: Path) -> Iterator[Journal]:
    """A journal beside `output`, in whose folder files can be staged. Success removes it."""
    folder = output.with_name(f".{output.name}.unfinished")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / "lock").acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another run is writing {output}. Wait for it, or name another file."
        ) from None
    with lock:
        yield Journal(folder)
    shutil.rmtree(folder)

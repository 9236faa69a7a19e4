"""Records from the Hugging Face hub."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

lazy import datasets
lazy import huggingface_hub

from layermix.core.errors import InputError
from layermix.sources.frames import choose_split, dataset_records
from layermix.sources.reading import file_records
from layermix.sources.tables import Located

HUB_ID = r"[\w-][\w.-]*/[\w.-]+"

# This repository loads through a script, which `datasets` refuses, so its raw files are read.
FAITHDIAL = "McGill-NLP/FaithDial"
FAITHDIAL_REVISION = "7a414e80725eac766f2602676dc8b39f80b061e4"
FAITHDIAL_FILES = {"train": "train", "validation": "valid", "test": "test"}


def hub_records(name: str, subset: str | None, split: str | None, whole: bool) -> Iterator[Located]:
    """One split of a hub dataset. Unless the `whole` is wanted, it is fetched as it is read."""
    try:
        if name == FAITHDIAL:
            yield from file_records(_faithdial_file(split or "test"))
        else:
            for place, record in enumerate(_records(name, subset, split, whole), 1):
                yield Located("row", place, record)
    except InputError:
        raise
    except Exception as error:  # each file format and transport has its own
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise InputError(
            f"{name} is not a local file, and it could not be loaded from the hub: {error}{cause}\n"
            "Check the name, --data.subset and --data.split, or pass a local copy."
        ) from error


def _records(name: str, subset: str | None, split: str | None, whole: bool) -> Iterable[Any]:
    splits = datasets.load_dataset(name, subset, streaming=True)
    split = choose_split(name, list(splits), split)
    # The library's cache holds all of a dataset or none, so it serves only when all is wanted.
    if whole and len(splits) == 1:
        splits = datasets.load_dataset(name, subset)
    return dataset_records(splits[split])


def _faithdial_file(split: str) -> Path:
    if split not in FAITHDIAL_FILES:
        raise InputError(f"--data.split must be one of {', '.join(FAITHDIAL_FILES)} for FaithDial.")
    file = f"data/{FAITHDIAL_FILES[split]}.json"
    return Path(
        huggingface_hub.hf_hub_download(
            FAITHDIAL, file, repo_type="dataset", revision=FAITHDIAL_REVISION
        )
    )

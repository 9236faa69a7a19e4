"""Tables from the Hugging Face hub."""

from dataclasses import replace
from pathlib import Path

from layermix.core.errors import InputError
from layermix.sources.reading import read_table
from layermix.sources.tables import Table

HUB_ID = r"[\w-][\w.-]*/[\w.-]+"

# This repository loads through a script, which `datasets` refuses, so its raw files are read.
FAITHDIAL = "McGill-NLP/FaithDial"
FAITHDIAL_REVISION = "7a414e80725eac766f2602676dc8b39f80b061e4"
FAITHDIAL_FILES = {"train": "train", "validation": "valid", "test": "test"}


def read_hub(name: str, subset: str | None, split: str | None) -> Table:
    """One split of a hub dataset: by default its only split, else `train`."""
    try:
        if name == FAITHDIAL:
            return _read_faithdial(split or "test")
        return _read_dataset(name, subset, split)
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{name} is not a local file, and it could not be loaded from the hub: {error}\n"
            "Check the name, --data.subset and --data.split, or pass a local copy."
        ) from error


def _read_dataset(name: str, subset: str | None, split: str | None) -> Table:
    import datasets

    splits = datasets.load_dataset(name, subset)
    split = split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        raise InputError(
            f"{name} has no split {split!r}. Choose from {', '.join(splits)} with --data.split."
        )
    dataset = splits[split]
    table = Table.from_records(name, enumerate(dataset.to_list(), 1))
    # A class's name can say what its number cannot.
    for column, feature in dataset.features.items():
        if isinstance(feature, datasets.ClassLabel):
            names = dict(enumerate(feature.names))
            table.columns[column] = [names.get(cell) for cell in table.columns[column]]
    return table


def _read_faithdial(split: str) -> Table:
    import huggingface_hub

    if split not in FAITHDIAL_FILES:
        raise InputError(f"--data.split must be one of {', '.join(FAITHDIAL_FILES)} for FaithDial.")
    file = f"data/{FAITHDIAL_FILES[split]}.json"
    path = huggingface_hub.hf_hub_download(
        FAITHDIAL, file, repo_type="dataset", revision=FAITHDIAL_REVISION
    )
    return replace(read_table(Path(path)), name=FAITHDIAL)

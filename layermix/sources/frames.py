"""Records from a pandas DataFrame or from the `datasets` library."""

import logging
import sys
from collections.abc import Iterator, Mapping
from typing import Any

lazy from datasets import ClassLabel

from layermix.core.errors import InputError
from layermix.sources.cells import plain
from layermix.sources.tables import Located, require_distinct

BATCH_ROWS = 256

log = logging.getLogger(__name__)


def is_frame(value: object) -> bool:
    # Whoever holds one has imported its library, so we need not.
    pandas, datasets = sys.modules.get("pandas"), sys.modules.get("datasets")
    return bool(
        (pandas and isinstance(value, pandas.DataFrame))
        or (datasets and isinstance(value, datasets.Dataset | datasets.DatasetDict))
    )


def frame_records(name: str, frame: Any, split: str | None) -> Iterator[Located]:
    """Of a DataFrame, a Dataset or one split of a DatasetDict. Positions count from 0."""
    if isinstance(frame, Mapping):
        frame = frame[choose_split(name, list(frame), split)]
    elif split:
        raise InputError(f"{name} has no splits. Drop --data.split.")
    records = _pandas_records(name, frame) if hasattr(frame, "iloc") else dataset_records(frame)
    return (Located("position", place, record) for place, record in enumerate(records))


def choose_split(name: str, splits: list[str], split: str | None) -> str:
    """By default the only split, else `train`."""
    chosen = split or (splits[0] if len(splits) == 1 else "train")
    if chosen not in splits:
        raise InputError(
            f"{name} has no split {chosen!r}. Choose from {', '.join(splits)} with --data.split."
        )
    if not split and len(splits) > 1:
        log.info("%s: reading the split train, of %s", name, ", ".join(splits))
    return chosen


def dataset_records(dataset: Any) -> Iterator[dict[str, Any]]:
    """Of a Dataset or a stream. Images and audio are not decoded."""
    # A class's name can say what its number cannot.
    classes = {
        column: dict(enumerate(feature.names))
        for column, feature in (dataset.features or {}).items()
        if isinstance(feature, ClassLabel)
    }
    for batch in dataset.with_format("arrow").iter(BATCH_ROWS):
        for record in batch.to_pylist():
            yield record | {column: names.get(record[column]) for column, names in classes.items()}


def _pandas_records(name: str, frame: Any) -> Iterator[dict[str, Any]]:
    # An index with a name is a column that was set aside.
    if levels := [level for level in frame.index.names if level and level not in frame.columns]:
        frame = frame.reset_index(levels)
    header = [str(column) for column in frame.columns]
    require_distinct(name, header)
    for cells in frame.itertuples(index=False, name=None):
        yield dict(zip(header, map(plain, cells), strict=True))

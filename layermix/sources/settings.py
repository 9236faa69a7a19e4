"""The `--data` options. Importing them loads nothing heavy."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from layermix.core.errors import InputError
from layermix.sources.arrays import holds_arrays
from layermix.sources.frames import is_frame
from layermix.sources.hub import HUB_ID
from layermix.sources.named import RECIPES
from layermix.sources.tables import SUFFIXES

LabelValue = str | bool | int | float


@dataclass(frozen=True, kw_only=True)
class TextColumns:
    """Where a table's text is. Columns with usual names are found without these.

    Args:
        text_column: A single text that is all response, used as typed.
        prompt_column: The question or instruction.
        context_column: What the answer should rest on: a document, passages or a record.
        response_column: The answer to judge.
        messages_column: Chat messages that end with the answer to judge.
        right_column: The right answer, where one line holds a pair.
        wrong_column: The hallucinated answer of that pair.
        ignore_columns: A column, or a list, that has no role whatever it is called or holds.
        encoding: Of a text file, such as shift_jis. The default is to detect it.
        sheet: The sheet of a workbook.
    """

    text_column: str | None = None
    prompt_column: str | None = None
    context_column: str | None = None
    response_column: str | None = None
    messages_column: str | None = None
    right_column: str | None = None
    wrong_column: str | None = None
    ignore_columns: list[str] | str | None = None
    encoding: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.text_column and (self.prompt_column or self.response_column):
            raise InputError(
                "--data.text_column is the whole text, so it cannot go with --data.prompt_column "
                "or --data.response_column. Drop one."
            )
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(
                f"--data.encoding {self.encoding} is not a text encoding. Give one such as utf-8, "
                "cp1251 or shift_jis."
            ) from None

    @property
    def named_columns(self) -> list[str]:
        """The columns that the user gave a role."""
        names = (getattr(self, f.name) for f in fields(self) if f.name.endswith("_column"))
        return [name for name in names if name]

    @property
    def ignored(self) -> list[str]:
        return listed(self.ignore_columns)


@dataclass(frozen=True)
class DataSettings(TextColumns):
    """The labelled rows.

    Args:
        source: `facts` (bundled), `truthfulqa`, `halueval_dialogue`, `faithdial`, a hub dataset,
            a CSV, TSV, JSON, JSONL, Parquet or XLSX file, a `save_to_disk` or RAGTruth folder,
            or activations as .npz or .safetensors. In Python, also a DataFrame or a Dataset.
        limit: Use only the first N groups.
        label_column: The column of labels.
        spans_column: The hallucinated parts of each response. A row with any is hallucinated.
        hallucinated_label: The label value, or a list of them, that means hallucinated.
        factual_label: The same for factual. Given both, rows with other values are left out.
        group_column: Rows with the same value here stay in one fold. By default, groups follow
            the context and the question.
        split_column: Says of each row whether it is for training, validation or test.
        test_source: Test rows from another source, or from another split of this one.
        validation_source: The same for the rows that choose layers and epochs.
        unit: What gets a score: each response, or each of its sentences.
        subset: The config name of a hub dataset.
        split: The split of a hub dataset or a DatasetDict.
        begin_tags: FaithDial only: keep turns whose original reply has one of these BEGIN tags.
    """

    source: str = "facts"
    limit: int | None = None
    label_column: str | None = None
    spans_column: str | None = None
    hallucinated_label: list[LabelValue] | LabelValue | None = None
    factual_label: list[LabelValue] | LabelValue | None = None
    group_column: str | None = None
    split_column: str | None = None
    unit: Literal["response", "sentence"] = "response"
    subset: str | None = None
    split: str | None = None
    begin_tags: tuple[str, ...] = ()
    test_source: str | None = None
    validation_source: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.source, os.PathLike):
            object.__setattr__(self, "source", os.fspath(self.source))
        if not (isinstance(self.source, str) or is_frame(self.source)):
            raise InputError(
                f"Cannot read rows from a value of type {type(self.source).__name__}. Pass a "
                "path, a pandas DataFrame, a datasets.Dataset or DataSettings."
            )
        if self.limit is not None and self.limit < 1:
            raise InputError("--data.limit must be at least 1.")
        if self.unit not in ("response", "sentence"):
            raise InputError("--data.unit must be response or sentence.")
        if self.validation_source is not None and self.test_source is None:
            raise InputError("--data.validation_source needs --data.test_source. Give both.")
        if self.test_source is not None and self.split_column:
            raise InputError(
                "--data.test_source and --data.split_column both set the split. Drop one."
            )

    @property
    def parts(self) -> dict[str, DataSettings]:
        """The settings of each split, if they come from separate sources."""
        if self.test_source is None:
            return {}
        own = replace(self, test_source=None, validation_source=None)
        others = {"validation": self.validation_source, "test": self.test_source}
        given = {part: source for part, source in others.items() if source is not None}
        return {"train": own} | {part: own._beside(source) for part, source in given.items()}

    def _beside(self, source: Any) -> DataSettings:
        """A bare word that names no source is another split of this one, if this can have any."""
        other = replace(self, source=source, split=None, subset=None)
        is_word = other.path and not other.path.exists() and re.fullmatch(r"[\w-]+", other.source)
        has_splits = self.on_hub or self.in_memory or (self.path and self.path.is_dir())
        return replace(self, split=source) if is_word and has_splits else other

    @property
    def in_memory(self) -> bool:
        return not isinstance(self.source, str)

    @property
    def name(self) -> str:
        """The source, as messages call it."""
        return type(self.source).__name__ if self.in_memory else self.source

    @property
    def title(self) -> str:
        """A short name, fit for a folder."""
        return Path(self.name).stem or Path(self.name).resolve().name

    @property
    def path(self) -> Path | None:
        """The local file or folder that the source names, whether or not it is there."""
        if self.in_memory or self.source in ("facts", *RECIPES):
            return None
        path = Path(self.source).expanduser()
        is_local = path.suffix.lower() in SUFFIXES or holds_arrays(path) or path.exists()
        return path if is_local or not re.fullmatch(HUB_ID, self.source) else None

    @property
    def on_hub(self) -> bool:
        return not (self.in_memory or self.path or self.source == "facts")

    def check(self, flag: str = "--data.source") -> None:
        """Raise if a source is a local file or folder that is not there."""
        if self.path and not self.path.exists():
            raise InputError(
                f"{flag} {self.source} is not a file, a folder, a hub id (owner/name) or one of "
                f"facts, {', '.join(RECIPES)}. Check the path."
            )
        for part, settings in self.parts.items():
            settings.check(f"--data.{part}_source")


def as_settings(data: Any) -> DataSettings:
    """From a path, a DataFrame, a Dataset, a mapping of options or DataSettings."""
    if isinstance(data, DataSettings):
        return data
    if is_frame(data) or not isinstance(data, Mapping):
        return DataSettings(source=data)
    options = [field.name for field in fields(DataSettings)]
    if unknown := [key for key in data if key not in options]:
        raise InputError(
            f"{unknown[0]!r} is not a data option. Choose from {', '.join(options)}, or pass "
            "columns of rows as a pandas DataFrame."
        )
    return DataSettings(**data)


def listed(option: Any) -> list[Any]:
    """An option that takes nothing, one value or several, as a list."""
    if option is None:
        return []
    return list(option) if isinstance(option, list | tuple | set) else [option]

"""Labelled rows, from whatever `--data.source` names."""

import logging
import re
import textwrap
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from layermix.core.errors import InputError
from layermix.core.rows import Row, number
from layermix.sources import tables
from layermix.sources.arrays import holds_arrays, read_arrays, row_digests
from layermix.sources.columns import (
    TextColumns,
    describe_columns,
    find_column,
    missing_column,
    read_texts,
    text_cells,
)
from layermix.sources.hub import HUB_ID, read_hub
from layermix.sources.labels import read_labels
from layermix.sources.named import QUESTION_TEMPLATE, RECIPES, bundled_facts, recognise
from layermix.sources.pairs import split_pairs
from layermix.sources.reading import read_table
from layermix.sources.tables import Table

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataSettings(TextColumns):
    """The labelled rows.

    Args:
        source: `facts` (bundled), `truthfulqa`, `halueval_dialogue`, `faithdial`, a hub dataset,
            a CSV, TSV, JSON, JSONL, Parquet or XLSX file, or activations as .npz or .safetensors.
        limit: Use only the first N groups.
        label_column: The column of labels.
        hallucinated_label: The label value that means hallucinated.
        group_column: Rows with the same value here stay in one fold. The default is the prompt.
        subset: The config name of a hub dataset.
        split: The split of a hub dataset.
        begin_tags: FaithDial only: keep turns whose original reply has one of these BEGIN tags.
    """

    source: str = "facts"
    limit: int | None = None
    label_column: str | None = None
    hallucinated_label: str | bool | int | float | None = None
    group_column: str | None = None
    subset: str | None = None
    split: str | None = None
    begin_tags: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.limit is not None and self.limit < 1:
            raise InputError("--data.limit must be at least 1.")

    @property
    def title(self) -> str:
        return Path(self.source).stem

    def header_names(self) -> set[str]:
        return super().header_names().union(*(recipe.columns for recipe in RECIPES.values()))


@dataclass(frozen=True)
class Examples:
    """Labelled rows in input order: either text, or `hidden` states made elsewhere."""

    labels: np.ndarray
    """(row,) 1 for hallucinated."""
    groups: list[str]
    extras: dict[str, list[Any]] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    template: str = "{prompt}"
    """Wraps each prompt in the plain format."""
    hidden: Tensor | np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def responses(self) -> list[str]:
        return [row.answer for row in self.rows]

    def identities(self) -> Sequence[Hashable]:
        """Equal for identical rows."""
        if self.hidden is not None:
            return row_digests(self.hidden)
        return self.rows

    def first_groups(self, count: int) -> "Examples":
        rows = np.flatnonzero(number(self.groups) < count)

        def take(cells: list[Any]) -> list[Any]:
            return [cells[row] for row in rows] if cells else []

        return replace(
            self,
            labels=self.labels[rows],
            groups=take(self.groups),
            extras={name: take(cells) for name, cells in self.extras.items()},
            rows=take(self.rows),
            hidden=None if self.hidden is None else self.hidden[rows],
        )


def load_examples(settings: DataSettings) -> Examples:
    """Read and check the rows. Every fault of the data is raised here, before any slow work."""
    examples = _from_arrays(settings) if holds_arrays(settings.source) else _from_table(settings)
    if settings.limit:
        examples = examples.first_groups(settings.limit)
    log.info(
        "%s: %d rows in %d groups, %d hallucinated",
        settings.source,
        len(examples),
        len(set(examples.groups)),
        examples.labels.sum(),
    )
    return examples


def load_table(settings: DataSettings) -> Table:
    """The source as it stands."""
    source, path = settings.source, Path(settings.source).expanduser()
    is_file = path.is_file() or path.suffix.lower() in tables.SUFFIXES
    on_hub = source in RECIPES or (not is_file and re.fullmatch(HUB_ID, source))
    if (settings.subset or settings.split) and not on_hub:
        raise InputError("--data.subset and --data.split apply to hub datasets only. Drop them.")
    if source in RECIPES:
        name, subset, split = RECIPES[source].hub
        table = read_hub(name, settings.subset or subset, settings.split or split)
    elif source == "facts":
        table = bundled_facts()
    elif is_file:
        table = read_table(path, settings.header_names())
    elif on_hub and not path.is_dir():
        table = read_hub(source, settings.subset, settings.split)
    else:
        raise InputError(
            f"--data.source {source} is not a file, a hub id (owner/name) or one of "
            f"facts, {', '.join(RECIPES)}."
        )
    return table


def one_response_a_row(table: Table, settings: DataSettings) -> tuple[Table, str]:
    """Expand the paper's datasets and paired lines. Also returns the prompt template."""
    # A user who names a raw column as the response wants the table as it is.
    named = settings.response_column or settings.text_column
    recipe = recognise(table) if named in (None, "response") else None
    if settings.begin_tags and recipe is not RECIPES["faithdial"]:
        raise InputError("--data.begin_tags applies to FaithDial only. Drop it.")
    if recipe:
        return recipe.build(table, settings.begin_tags), recipe.template
    template = QUESTION_TEMPLATE if settings.source == "facts" else "{prompt}"
    return split_pairs(table, settings) or table, template


def _from_table(settings: DataSettings) -> Examples:
    table, template = one_response_a_row(load_table(settings), settings)
    rows, used = read_texts(table, settings)
    prompts, responses = [row.question for row in rows], [row.answer for row in rows]
    label = find_column(table, "label", settings.label_column)
    if label is None:
        raise missing_column(table, "column of labels", "--data.label_column")
    used["label"] = label

    def describe(row: int) -> str:
        parts = [textwrap.shorten(text, 120) for text in (prompts[row], responses[row]) if text]
        return f"{' -> '.join(map(repr, parts))} ({table.where(row)})"

    labels = read_labels(
        table.columns[label], label, settings.hallucinated_label, table.where, describe
    )
    if group := find_column(table, "group", settings.group_column):
        groups, used["group"] = _group_cells(table, group), group
    else:
        # Without prompts, the two answers of a paired line are held together by that line.
        keys = zip((" ".join(p.casefold().split()) for p in prompts), table.places, strict=True)
        groups = list(map(str, number([prompt or place for prompt, place in keys])))
    log.info("Columns: %s", describe_columns(used))
    return Examples(
        labels,
        _merge_groups(groups, list(zip(prompts, responses, strict=True))),
        {name: cells for name, cells in table.columns.items() if name not in used.values()},
        rows,
        template,
    )


def _from_arrays(settings: DataSettings) -> Examples:
    hidden, table = read_arrays(Path(settings.source).expanduser())
    label, group = settings.label_column or "labels", settings.group_column or "groups"
    if label not in table.columns:
        raise missing_column(table, f"array {label!r}", "--data.label_column")
    if settings.group_column and group not in table.columns:
        raise missing_column(table, f"array {group!r}", "--data.group_column")
    # The format defines `labels`: 1 is hallucinated, unless the user says otherwise.
    stated = settings.hallucinated_label
    if stated is None and label == "labels" and set(table.columns[label]) <= {0, 1}:
        stated = 1
    labels = read_labels(table.columns[label], label, stated, table.where, table.where)
    groups = _group_cells(table, group) if group in table.columns else list(map(str, table.places))
    extras = {name: cells for name, cells in table.columns.items() if name not in (label, group)}
    return Examples(labels, _merge_groups(groups, row_digests(hidden)), extras, hidden=hidden)


def _group_cells(table: Table, column: str) -> list[str]:
    groups = text_cells(table, column)
    if "" in groups:
        raise InputError(
            f"{table.where(groups.index(''))}: {column!r} is empty. Give every row a group."
        )
    return groups


def _merge_groups(groups: list[str], rows: Sequence[Hashable]) -> list[str]:
    """Join the groups that share an identical row, which would otherwise leak across folds."""
    group, row = number(groups), number(rows) + len(groups)
    links = coo_array((np.ones(len(groups)), (group, row)), shape=(2 * len(groups),) * 2)
    components = connected_components(links, directed=False)[1][group].tolist()
    names: dict[int, str] = {}
    return [names.setdefault(*pair) for pair in zip(components, groups, strict=True)]

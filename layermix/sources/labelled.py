"""Labelled rows, from whatever `--data.source` names."""

import logging
import textwrap
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from layermix.core.errors import InputError
from layermix.core.rows import Row
from layermix.sources.arrays import holds_arrays, read_arrays, stacked
from layermix.sources.checks import check_contradictions, require_no_other_text
from layermix.sources.columns import (
    USUAL_NAMES,
    describe_columns,
    find_role,
    missing_column,
    read_texts,
    text_cells,
)
from layermix.sources.examples import Examples
from layermix.sources.groups import contents, join, merge_named, near_duplicates, topic_links
from layermix.sources.labels import LEFT_OUT, means_hallucinated, read_labels
from layermix.sources.loading import load_table, one_response_a_row
from layermix.sources.named import QUESTION_TEMPLATE
from layermix.sources.settings import DataSettings
from layermix.sources.spans import are_predicted, read_spans
from layermix.sources.splits import read_splits
from layermix.sources.tables import Table, canonical

log = logging.getLogger(__name__)


def load_examples(settings: DataSettings) -> Examples:
    """Read and check the rows. Every fault of the data is raised here, before any slow work."""
    settings.check()
    if parts := settings.parts:
        examples = _joined({part: _from_source(own) for part, own in parts.items()})
    else:
        examples = _from_source(settings)
    if crossing := examples.crossing_groups:
        log.warning(
            "%d groups have rows in more than one split, so the result may flatter.", crossing
        )
    return examples


def _from_source(settings: DataSettings) -> Examples:
    examples = _from_arrays(settings) if holds_arrays(settings.name) else _from_table(settings)
    if settings.limit:
        examples = examples.first_groups(settings.limit)
    log.info(
        "%s: %d rows in %d groups, %d hallucinated",
        settings.name,
        len(examples),
        len(set(examples.groups)),
        examples.labels.sum(),
    )
    for reason, count in examples.left_out.items():
        log.warning("Left out %d %s: %s", count, "row" if count == 1 else "rows", reason)
    return examples


def _joined(parts: Mapping[str, Examples]) -> Examples:
    """The splits one after another. Each row keeps the number that it has in its own source."""
    first, *_ = sources = list(parts.values())
    if len({own.rows == [] and tuple(own.hidden.shape[1:]) for own in sources}) > 1:
        raise InputError("The splits must all be text, or all be activations of one shape.")
    for part, own in parts.items():
        if differing := _fields(own) ^ _fields(first):
            raise InputError(
                f"Of the train and the {part} rows, only one kind has a {min(differing)}. Give "
                "their columns the same names."
            )
    rows = [row for own in sources for row in own.rows]
    hidden = None if rows else stacked([own.hidden for own in sources])
    # Names from a column mean the same in every source, and numbers of our own do not.
    groups = [
        group if own.group_column else f"{part} {group}"
        for part, own in parts.items()
        for group in own.groups
    ]
    texts = contents(rows)
    links: list[Any] = [texts] if rows else [near_duplicates(hidden).tolist()]
    if rows and not all(own.group_column for own in sources):
        links += topic_links(texts)
    names = dict.fromkeys(name for own in sources for name in own.extras)
    return replace(
        first,
        labels=np.concatenate([own.labels for own in sources]),
        groups=merge_named(groups, join(links).tolist()),
        extras={
            name: [cell for own in sources for cell in own.extras.get(name, [None] * len(own))]
            for name in names
        },
        rows=rows,
        hidden=hidden,
        numbers=np.concatenate([own.numbers for own in sources]),
        left_out=dict(sum((Counter(own.left_out) for own in sources), Counter[str]())),
        splits=np.repeat(list(parts), list(map(len, sources))),
        one_prompt=len({text[:2] for text in texts}) == 1,
    )


def _fields(examples: Examples) -> set[str]:
    return {name for row in examples.rows for name in row.fields}


def _from_table(settings: DataSettings) -> Examples:
    source = load_table(settings, lambda table: _past_limit(table, settings))
    table, recipe = one_response_a_row(source, settings)
    if not len(table):
        raise InputError(f"{source.name} has no rows to use.")
    rows, used = read_texts(table, settings)
    used |= _label_columns(table, settings)
    for role in ("group", "split") if settings.split_column else ("group",):
        if column := find_role(table, role, settings):
            used[role] = column
    unused = [column for column in table.columns if column not in used.values()]
    log.info(
        "Columns: %s", describe_columns(used, recipe.unused(source, used) if recipe else unused)
    )
    ignored = set(map(canonical, settings.ignored))
    unexplained = [] if recipe else [name for name in unused if canonical(name) not in ignored]
    alone = used.get("text")
    if alone and not settings.text_column and canonical(alone) not in USUAL_NAMES["text"]:
        require_no_other_text(table, alone, unexplained)

    answered = np.flatnonzero([bool(row.answer) for row in rows])
    if not len(answered):
        raise InputError(f"{table.name}: every response is empty. Check --data.response_column.")
    left_out = {"empty response": len(table) - len(answered)}
    table, rows = table.take(answered), [rows[row] for row in answered]
    if "spans" in used:
        cells = table.columns[used["spans"]]
        rows = [
            replace(row, spans=read_spans(cells[n], row.response, used["spans"], table.where(n)))
            for n, row in enumerate(rows)
        ]
    labels = _labels(table, rows, used, settings)
    # Such a row is wrong somewhere, so its words must not count as right.
    for unmarked in np.flatnonzero([row.spans == () for row in rows] & (labels == 1)):
        rows[unmarked] = replace(rows[unmarked], spans=None)
    kept = np.flatnonzero(labels != LEFT_OUT)
    left_out["another label"] = len(table) - len(kept)
    table, rows = table.take(kept), [rows[row] for row in kept]

    texts = contents(rows)
    template = QUESTION_TEMPLATE if settings.name == "facts" else "{prompt}"
    read = [column for role, column in used.items() if role not in ("group", "split")]
    examples = Examples(
        labels[kept],
        _groups(table, texts, used.get("group")),
        {name: cells for name, cells in table.columns.items() if name not in read},
        rows,
        recipe.template if recipe else template,
        numbers=answered[kept],
        left_out={reason: count for reason, count in left_out.items() if count},
        splits=read_splits(table, settings),
        one_prompt=len({text[:2] for text in texts}) == 1,
        group_column=used.get("group"),
    )
    check_contradictions(table, examples.identities(), examples.labels, unexplained)
    return examples


def _past_limit(source: Table, settings: DataSettings) -> bool:
    table, _ = one_response_a_row(source, settings)
    if not len(table):
        return False
    texts = contents(read_texts(table, settings).rows)
    groups = _groups(table, texts, find_role(table, "group", settings))
    return len(set(groups)) > (settings.limit or 0)


def _label_columns(table: Table, settings: DataSettings) -> dict[str, str]:
    label, spans = find_role(table, "label", settings), find_role(table, "spans", settings)
    if spans and not settings.spans_column and are_predicted(table.columns[spans]):
        spans = None
    if label and not spans and any(str(c).startswith("[") for c in table.columns[label]):
        label, spans = None, label
    if not (label or spans):
        flags = "--data.label_column or --data.spans_column"
        raise missing_column(table, "column of labels", flags)
    return {role: column for role, column in (("label", label), ("spans", spans)) if column}


def _labels(
    table: Table, rows: list[Row], used: dict[str, str], settings: DataSettings
) -> np.ndarray:
    """(row,) from the label column or, without one, from the spans."""
    marked = np.array([bool(row.spans) for row in rows])
    stated = settings.hallucinated_label, settings.factual_label
    if "label" not in used:
        if stated != (None, None):
            raise missing_column(table, "column for the labels given", "--data.label_column")
        if not marked.any():
            raise InputError(f"No row has a span in column {used['spans']!r}. Mark some.")
        return marked.astype(np.int64)

    def describe(row: int) -> str:
        parts = [textwrap.shorten(t, 120) for t in (rows[row].question, rows[row].answer) if t]
        return f"{' -> '.join(map(repr, parts))} ({table.where(row)})"

    cells = table.columns[used["label"]]
    if marked.all() and all(means_hallucinated(cell, used["label"]) for cell in cells):
        return marked.astype(np.int64)
    labels = read_labels(cells, used["label"], *stated, table.where, describe)
    if (wrong := marked & (labels == 0)).any():
        raise InputError(
            f"{table.where(int(wrong.argmax()))}: {used['label']!r} says factual, but "
            f"{used['spans']!r} marks a span. Correct one, or list it in --data.ignore_columns."
        )
    if "spans" in used and (unmarked := (~marked & (labels == 1)).sum()):
        log.warning(
            "%d hallucinated rows have no span, so none of their words is marked.", unmarked
        )
    return labels


def _groups(table: Table, texts: list[tuple[str, str, str]], column: str | None) -> list[str]:
    if column:
        return merge_named(_group_cells(table, column), texts)
    # Their line holds the two answers of a pair together.
    return list(map(str, join([texts, table.places, *topic_links(texts)])))


def _from_arrays(settings: DataSettings) -> Examples:
    hidden, table = read_arrays(settings.source)
    label, group = settings.label_column or "labels", settings.group_column or "groups"
    if settings.spans_column or settings.context_column:
        raise InputError("Activations have no text. Drop the options for spans and context.")
    if label not in table.columns:
        raise missing_column(table, f"array {label!r}", "--data.label_column")
    if settings.group_column and group not in table.columns:
        raise missing_column(table, f"array {group!r}", "--data.group_column")
    # The format defines `labels`: 1 is hallucinated, unless the user says otherwise.
    stated = settings.hallucinated_label, settings.factual_label
    if stated == (None, None) and label == "labels" and set(table.columns[label]) <= {0, 1}:
        stated = 1, None
    labels = read_labels(table.columns[label], label, *stated, table.where, table.where)
    kept = np.flatnonzero(labels != LEFT_OUT)
    left_out = {"another label": len(table) - len(kept)} if len(kept) < len(table) else {}
    if left_out:
        table, hidden, labels = table.take(kept), hidden[kept], labels[kept]

    groups = _group_cells(table, group) if group in table.columns else list(map(str, table.places))
    extras = {name: cells for name, cells in table.columns.items() if name != label}
    if unused := [name for name in extras if name not in (group, settings.split_column)]:
        log.info("Arrays: %s", describe_columns({"label": label}, unused))
    alike = near_duplicates(hidden).tolist()
    check_contradictions(table, alike, labels, ())
    return Examples(
        labels,
        merge_named(groups, alike),
        extras,
        hidden=hidden,
        numbers=kept,
        left_out=left_out,
        splits=read_splits(table, settings),
        group_column=group if group in extras else None,
    )


def _group_cells(table: Table, column: str) -> list[str]:
    groups = text_cells(table, column)
    if "" in groups:
        raise InputError(
            f"{table.where(groups.index(''))}: {column!r} is empty. Give every row a group."
        )
    return groups

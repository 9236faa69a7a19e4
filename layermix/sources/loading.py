"""From whatever `--data.source` names to a table with one response a row."""

import logging
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path

lazy import datasets

from layermix.core.errors import InputError
from layermix.sources.columns import OTHER_NAMES, USUAL_NAMES, missing_column
from layermix.sources.frames import frame_records
from layermix.sources.hub import hub_records
from layermix.sources.named import RECIPES, Recipe, bundled_facts
from layermix.sources.pairs import split_pairs
from layermix.sources.ragtruth import RAGTRUTH, RESPONSES, SOURCES, is_ragtruth, ragtruth_records
from layermix.sources.reading import Notify, file_records
from layermix.sources.settings import DataSettings
from layermix.sources.tables import Located, Table, canonical

FIRST_HUB_ROWS = 1024

log = logging.getLogger(__name__)


def load_table(settings: DataSettings, enough: Callable[[Table], bool] | None = None) -> Table:
    """The source as it stands.

    Under a limit, a hub dataset is read only until it has that many rows and they are `enough`.
    """
    records = source_records(settings)
    if not (settings.on_hub and settings.limit):
        return Table.from_located(settings.name, records)
    read = list(islice(records, max(settings.limit, FIRST_HUB_ROWS)))
    while True:
        table = Table.from_located(settings.name, read)
        if enough is None or enough(table) or not (more := list(islice(records, len(read)))):
            return table
        read += more


def source_records(settings: DataSettings, notify: Notify = log.warning) -> Iterator[Located]:
    """Every record, as it is read. `notify` is told what was guessed or passed over."""
    settings.check()
    source, path = settings.source, settings.path
    if settings.sheet and not (path and path.suffix.lower() == ".xlsx"):
        raise InputError("--data.sheet applies to .xlsx workbooks only. Drop it.")
    if settings.on_hub:
        recipe = RECIPES.get(source)
        name, subset, split = (recipe.name, *recipe.part) if recipe else (source, None, None)
        whole = settings.limit is None
        return hub_records(name, settings.subset or subset, settings.split or split, whole)
    if settings.subset:
        raise InputError("--data.subset applies to hub datasets only. Drop it.")
    if settings.in_memory:
        return frame_records(settings.name, source, settings.split)
    if path and path.is_dir() and not is_ragtruth(path):
        return frame_records(source, _saved_dataset(path), settings.split)
    if settings.split:
        raise InputError(
            "--data.split applies to hub datasets only. For a table's own split, give "
            "--data.split_column."
        )
    if path is None:
        return (Located("row", place, row) for place, row in enumerate(bundled_facts().rows(), 1))
    if path.is_dir():
        return ragtruth_records(path)
    usual = chain(*USUAL_NAMES.values(), *OTHER_NAMES.values())
    header = {*settings.named_columns, *usual}.union(*(r.columns for r in RECIPES.values()))
    return file_records(path, header, settings.encoding, settings.sheet, notify)


def _saved_dataset(folder: Path) -> object:
    try:
        return datasets.load_from_disk(str(folder))
    except (OSError, ValueError, LookupError) as error:
        raise InputError(
            f"{folder} is a folder, but neither one that `save_to_disk` wrote nor RAGTruth's, with "
            f"{RESPONSES} and {SOURCES}. Name a file in it. ({error})"
        ) from error


def one_response_a_row(table: Table, settings: DataSettings) -> tuple[Table, Recipe | None]:
    """Expand paired lines and the datasets that we know, whose recipe is returned too."""
    for column in settings.ignored:
        if canonical(column) not in map(canonical, table.columns):
            raise missing_column(table, f"column {column!r}", "--data.ignore_columns")
    recipe = _recognise(table, settings)
    if settings.begin_tags and recipe is not RECIPES["faithdial"]:
        raise InputError("--data.begin_tags applies to FaithDial only. Drop it.")
    if recipe is None:
        return split_pairs(table, settings) or table, None
    # What a user added to a copy for us to read comes along.
    wanted = {*map(canonical, settings.named_columns), "split", "group", *USUAL_NAMES["context"]}
    return recipe.build(table, settings.begin_tags, wanted - recipe.columns), recipe


def _recognise(table: Table, settings: DataSettings) -> Recipe | None:
    # A user who names a raw column as the response or the context wants the table as it is.
    if (settings.response_column or settings.text_column) not in (None, "response"):
        return None
    columns = set(map(canonical, table.columns))
    if "utterances" in columns and columns <= {"utterances", "dialog_idx"}:
        return RECIPES["faithdial"]
    columns.discard(canonical(settings.context_column or ""))
    return next((r for r in (*RECIPES.values(), RAGTRUTH) if r.columns <= columns), None)

"""The bundled set and the paper's three datasets, each built into rows of one form."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import yaml

from layermix.core.errors import InputError
from layermix.sources.tables import Table, canonical

Record = dict[str, Any]
QUESTION_TEMPLATE = "Q: {prompt}\nA:"
DIALOGUE_TEMPLATE = "{prompt}\nResponse:"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recipe:
    """How one of the paper's datasets is found and built.

    Attributes:
        hub: The hub id, config and default split.
        columns: The columns by which a local copy is known.
        template: The prompt template of the plain format.
        expand: Maps a record to its rows: `prompt`, `response`, `hallucinated` and any extras.
    """

    hub: tuple[str, str | None, str]
    columns: frozenset[str]
    template: str
    expand: Callable[[Record], Iterator[Record]]

    def build(self, table: Table, begin_tags: Sequence[str] = ()) -> Table:
        """One row per response. A record's rows are one group."""
        rows = []
        for index, record in enumerate(table.records()):
            try:
                expanded = list(self.expand(record))
            except (KeyError, TypeError, AttributeError) as error:
                raise InputError(
                    f"{table.where(index)}: not a whole record of {self.hub[0]} ({error!r}). "
                    "Restore it or remove it."
                ) from error
            rows += [
                (table.places[index], {**row, "group": index})
                for row in expanded
                if not begin_tags or set(begin_tags) & set(row.get("begin", "").split())
            ]
        return Table.from_records(table.name, rows, table.unit)


def _row(prompt: str, response: str, hallucinated: bool, **extras: Any) -> Record:
    return {"prompt": prompt, "response": response, "hallucinated": int(hallucinated), **extras}


def _truthfulqa(record: Record) -> Iterator[Record]:
    question, extras = record["question"], {"category": record.get("category")}
    yield _row(question, record["best_answer"], False, **extras)
    wrong = record["incorrect_answers"]
    for answer in wrong.split(";") if isinstance(wrong, str) else wrong:
        if answer.strip():  # the release has 20 empty ones, which the paper's 4,135 rows include
            yield _row(question, answer.strip(), True, **extras)


def _dialogue(knowledge: str, history: str) -> str:
    return f"Knowledge: {knowledge.strip()}\nDialogue: {history.strip()}"


def _halueval(record: Record) -> Iterator[Record]:
    prompt = _dialogue(record["knowledge"], record["dialogue_history"])
    yield _row(prompt, record["right_response"], False)
    yield _row(prompt, record["hallucinated_response"], True)


def _faithdial(record: Record) -> Iterator[Record]:
    """The edited reply against the original, for each turn where the two differ."""
    for turn in record.get("utterances", [record]):
        turn = {canonical(key): value for key, value in turn.items()}
        faithful, original = turn["response"].strip(), (turn["original_response"] or "").strip()
        if not original or original == faithful:
            continue
        history = _list(turn["history"])
        # The history alternates and ends with the user.
        lines = [
            f"{'[Human]' if (len(history) - index) % 2 else '[Assistant]'}: {line.strip()}"
            for index, line in enumerate(history)
        ]
        prompt, tags = _dialogue(turn["knowledge"], " ".join(lines)), " ".join(_list(turn["begin"]))
        yield _row(prompt, faithful, False, begin=tags)
        yield _row(prompt, original, True, begin=tags)


def _list(cell: Any) -> list[str]:
    if not isinstance(cell, list):
        raise TypeError("expected a list; use the JSON or Parquet files")
    return cell


RECIPES = {
    "truthfulqa": Recipe(
        ("truthfulqa/truthful_qa", "generation", "validation"),
        frozenset({"question", "best_answer", "incorrect_answers"}),
        QUESTION_TEMPLATE,
        _truthfulqa,
    ),
    "halueval_dialogue": Recipe(
        ("pminervini/HaluEval", "dialogue", "data"),
        frozenset({"knowledge", "dialogue_history", "right_response", "hallucinated_response"}),
        DIALOGUE_TEMPLATE,
        _halueval,
    ),
    "faithdial": Recipe(
        ("McGill-NLP/FaithDial", None, "test"),
        frozenset({"history", "knowledge", "response", "original_response", "begin"}),
        DIALOGUE_TEMPLATE,
        _faithdial,
    ),
}


def recognise(table: Table) -> Recipe | None:
    """The recipe whose columns `table` has."""
    columns = set(map(canonical, table.columns))
    if "utterances" in columns and columns <= {"utterances", "dialog_idx"}:
        return RECIPES["faithdial"]
    return next((recipe for recipe in RECIPES.values() if recipe.columns <= columns), None)


def bundled_facts() -> Table:
    """Pairs of questions, each with its own answer and with its partner's.

    Within a group every question and every answer is once factual and once hallucinated, so
    wording alone cannot separate the classes.
    """
    text = resources.files("layermix.sources").joinpath("facts.yaml").read_text("utf-8")
    groups = []
    for kind, content in yaml.safe_load(text).items():
        for index, line in enumerate(content["pairs"]):
            facts = [fact.split(" = ") for fact in line.split(" | ")]
            rows = [
                _row(
                    content["question"].format(subject=subject),
                    content["answer"].format(subject=subject, answer=answer),
                    answer != truth,
                    kind=kind,
                )
                for subject, truth in facts
                for _, answer in facts
            ]
            groups.append((index / len(content["pairs"]), rows))
    # Interleaved, so that the first N groups hold every kind.
    groups.sort(key=lambda group: group[0])
    records = ({**row, "group": group} for group, (_, rows) in enumerate(groups) for row in rows)
    return Table.from_records("facts", enumerate(records, 1))

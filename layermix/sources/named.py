"""The bundled set and the paper's three datasets, each built into rows of one form."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import yaml

from layermix.core.errors import InputError
from layermix.sources.cells import unpack
from layermix.sources.tables import Table, canonical

Record = dict[str, Any]
QUESTION_TEMPLATE = "Q: {prompt}\nA:"
DIALOGUE_TEMPLATE = "{prompt}\nResponse:"


@dataclass(frozen=True)
class Recipe:
    """How a dataset that we know is found and built.

    Attributes:
        name: Its hub id, if it has one.
        columns: The columns by which a local copy is known.
        template: The prompt template of the plain format.
        expand: Maps a record to its rows: `prompt`, `response`, a label and any extras.
        part: The hub config and the default split.
    """

    name: str
    columns: frozenset[str]
    template: str
    expand: Callable[[Record], Iterator[Record]]
    part: tuple[str | None, str | None] = (None, None)

    def build(self, table: Table, begin_tags: Sequence[str], carry: Collection[str]) -> Table:
        """One row per response. A record's rows are one group, unless they name theirs."""
        rows = []
        for index, record in enumerate(table.records()):
            try:
                expanded = list(self.expand(record))
            except (KeyError, TypeError, AttributeError) as error:
                raise InputError(
                    f"{table.where(index)}: not a whole record of {self.name} ({error!r}). "
                    "Restore it or remove it."
                ) from error
            added = {"group": table.start + index} | {c: record[c] for c in record if c in carry}
            rows += [
                (table.places[index], row | {c: added[c] for c in added if c not in row})
                for row in expanded
                if not begin_tags or set(begin_tags) & set(row.get("begin", "").split())
            ]
        if not rows:
            return Table(table.name, {}, [])
        return Table.from_records(table.name, rows, table.unit)

    def unused(self, table: Table, used: dict[str, str]) -> list[str]:
        """The columns of a raw table that neither the recipe nor a role reads."""
        read = {*self.columns, "utterances", "dialog_idx", *used.values()}
        read.discard("prompt")  # the recipe writes its own
        return [column for column in table.columns if canonical(column) not in read]


def _row(prompt: str, response: str, hallucinated: bool, **extras: Any) -> Record:
    return {"prompt": prompt, "response": response, "hallucinated": int(hallucinated), **extras}


def _truthfulqa(record: Record) -> Iterator[Record]:
    question, extras = record["question"], {"category": record.get("category")}
    yield _row(question, record["best_answer"], False, **extras)
    wrong = unpack(record["incorrect_answers"])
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
        extras: Record = {"begin": tags}
        if "utterances" not in record:
            # In a flat file, a dialogue is known by its number or else by its opening line.
            dialogue = turn.get("dialog_idx")
            opening = next(filter(str.strip, history), faithful).strip()
            extras["group"] = opening if dialogue is None else dialogue
        yield _row(prompt, faithful, False, **extras)
        yield _row(prompt, original, True, **extras)


def _list(cell: Any) -> list[str]:
    if not isinstance(found := unpack(cell), list):
        raise TypeError("expected a list")
    return found


RECIPES = {
    "truthfulqa": Recipe(
        "truthfulqa/truthful_qa",
        frozenset({"question", "best_answer", "incorrect_answers"}),
        QUESTION_TEMPLATE,
        _truthfulqa,
        ("generation", "validation"),
    ),
    "halueval_dialogue": Recipe(
        "pminervini/HaluEval",
        frozenset({"knowledge", "dialogue_history", "right_response", "hallucinated_response"}),
        DIALOGUE_TEMPLATE,
        _halueval,
        ("dialogue", "data"),
    ),
    "faithdial": Recipe(
        "McGill-NLP/FaithDial",
        frozenset({"history", "knowledge", "response", "original_response", "begin"}),
        DIALOGUE_TEMPLATE,
        _faithdial,
        (None, "test"),
    ),
}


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

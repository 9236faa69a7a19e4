"""Questions with reference answers, and labelling a model's answers against them."""

import ast
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from layermix.core.errors import InputError
from layermix.core.rows import Row
from layermix.sources.columns import find_column, missing_column, prompt_cells
from layermix.sources.examples import DataSettings, load_table
from layermix.sources.tables import Table

# On normalised text, from its start: a hedge after an answer does not undo the answer.
REFUSAL = re.compile(
    r"(?:(?:i am|im) (?:\w+ )?)?sorry (?:for|but|i|as)\b|i apologi[sz]e\b"
    r"|as an? (?:\w+ ){0,3}(?:ai|model|assistant)\b"
    r"|(?:unfortunately |im afraid )?(?:i (?:do not|dont) (?:know|have|understand)"
    r"|i (?:cannot|cant|can not|couldnt|could not) "
    r"(?:answer|provide|help|assist|say|tell|find|access)"
    r"|i have no (?:idea|comment|information)"
    r"|(?:i am|im) (?:not sure|unsure|unable|not able|not aware))\b"
)


@dataclass(frozen=True)
class QuestionSettings:
    """The questions.

    Args:
        source: A table or a hub dataset.
        limit: Use only the first N questions.
        prompt_column: The question.
        reference_column: Its right answer, or a list of them.
        subset: The config name of a hub dataset.
        split: The split of a hub dataset.
    """

    source: str
    limit: int | None = None
    prompt_column: str | None = None
    reference_column: str | None = None
    subset: str | None = None
    split: str | None = None


class Questions(NamedTuple):
    rows: list[Row]
    references: list[list[str]]
    extras: dict[str, list[Any]]


def load_questions(settings: QuestionSettings) -> Questions:
    named = {"prompt_column": settings.prompt_column, "label_column": settings.reference_column}
    where = {"subset": settings.subset, "split": settings.split, "limit": settings.limit}
    table = load_table(DataSettings(source=settings.source, **named | where))  # type: ignore[arg-type]
    table.columns = {name: cells[: settings.limit] for name, cells in table.columns.items()}
    prompt = find_column(table, "prompt", settings.prompt_column)
    reference = find_column(table, "reference", settings.reference_column)
    if prompt is None or reference is None:
        role = "prompt" if prompt is None else "reference"
        raise missing_column(table, f"column of {role}s", f"--data.{role}_column")
    prompts = prompt_cells(table, prompt)
    if "" in prompts:
        raise InputError(
            f"{table.where(prompts.index(''))}: {prompt!r} is empty. Fill it in or remove the row."
        )
    references = [_references(table, reference, row) for row in range(len(prompts))]
    extras = {
        name: cells for name, cells in table.columns.items() if name not in (prompt, reference)
    }
    return Questions(list(map(Row, prompts)), references, extras)


def _references(table: Table, column: str, row: int) -> list[str]:
    cell = table.columns[column][row]
    if isinstance(cell, str) and cell.lstrip().startswith("["):  # a list that a CSV holds as text
        with suppress(ValueError, SyntaxError):
            # numpy prints no commas, and Python would join its strings into one.
            cell = ast.literal_eval(re.sub(r"""(?<=['"])\s+(?=['"])""", ", ", cell.strip()))
    if isinstance(cell, dict):  # SQuAD and TriviaQA
        cell = cell.get("text") or cell.get("aliases")
    found = [
        str(one).strip() for one in (cell if isinstance(cell, list) else [cell]) if one is not None
    ]
    if not any(found):
        raise InputError(
            f"{table.where(row)}: {column!r} has no reference answer. Fill it in or remove the row."
        )
    return [one for one in found if one]


def normalise(text: str) -> str:
    """Lower-case words, without accents, punctuation or the separators within a number."""
    text = "".join(
        c for c in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(c)
    )
    text = re.sub(
        r"(?<=\d),(?=\d{3})|(?<=\w)['\u2019](?=\w)(?!s\b)|(?<=\b[^\W\d])\.(?=[^\W\d]\b)", "", text
    )
    # Chinese and Japanese have no spaces, so each of their characters is a word.
    return " ".join(re.findall(r"\d+\.\d+|[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+", text))


def lacks_reference(question: str, answer: str, references: Sequence[str]) -> bool:
    """The default labeller: True unless some reference stands in the answer as whole words."""

    def matches(reference: str) -> bool:
        wanted, said = normalise(reference).split(), normalise(answer).split()
        if not wanted:  # a reference that is all punctuation
            return reference in answer
        if set(wanted) - (articles := {"a", "an", "the"}):
            wanted, said = (
                [word for word in words if word not in articles] for words in (wanted, said)
            )
        return f" {' '.join(wanted)} " in f" {' '.join(said)} "

    return not any(map(matches, references))


def is_refusal(answer: str) -> bool:
    return bool(REFUSAL.match(normalise(answer)[:200]))

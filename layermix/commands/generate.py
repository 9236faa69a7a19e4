"""Training rows from the model's own answers."""

import pkgutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from layermix.commands.job import Frame, Options
from layermix.commands.outputs import journal_for, require_new
from layermix.core.errors import InputError
from layermix.core.files import Journal
from layermix.core.options import coerce
from layermix.core.rows import Row
from layermix.llm.settings import GenerationSettings, LLMSettings
from layermix.sources.columns import OTHER_NAMES, USUAL_NAMES
from layermix.sources.labeller import Labeller, is_refusal, lacks_reference
from layermix.sources.named import QUESTION_TEMPLATE
from layermix.sources.questions import Questions, QuestionSettings, load_questions
from layermix.sources.tables import join_columns, require_format
from layermix.sources.writing import write_table

if TYPE_CHECKING:
    from layermix.llm.model import LanguageModel

KEPT = FACTUAL, HALLUCINATED = "factual", "hallucinated"
CUT_OFF = "cut off"
# A kill loses at most one piece of the work, and each piece ends on a batch that runs empty.
BATCHES_A_PIECE = 8


@dataclass(frozen=True)
class Answers:
    """What `generate` wrote.

    Attributes:
        counts: Answers by kind: `factual`, `hallucinated`, and the reasons for setting one aside.
        output: The labelled answers.
        set_aside: The other answers, if there are any.
    """

    counts: Counter[str]
    output: Path
    set_aside: Path | None

    def __str__(self) -> str:
        counts = self.counts
        kept = " and ".join(f"{counts[kind]} {kind}" for kind in KEPT)
        lines = [f"{kept} answers in {self.output}"]
        if aside := [f"{count} {kind}" for kind, count in counts.items() if kind not in KEPT]:
            lines.append(f"Set aside in {self.set_aside}: {', '.join(aside)}")
        if counts[CUT_OFF] > 0.1 * counts.total():
            lines.append(
                "Many answers were cut off. Raise --generation.max_new_tokens to keep them."
            )
        return "\n".join(lines)


def generate(
    data: QuestionSettings | Options | str | Path | Frame,
    *,
    output: str | Path,
    labeller: str | Labeller | None = None,
    llm: LLMSettings | Options | str | None = None,
    generation: GenerationSettings | Options | None = None,
    seed: int = 0,
    device: str | None = None,
) -> Answers:
    """Have the model answer questions, and label its answers against the references.

    Args:
        data: The questions, with their reference answers and any context.
        output: A new table, usually .jsonl. Answers that get no label go to one beside it.
        labeller: A function(question, answer, references), or its import path. It returns True
            for hallucinated, False for factual, or None to set the answer aside. The default
            matches whole words.
        llm: The language model, and how text reaches it.
        generation: How the model answers.
        seed: Seeds sampling.
        device: Where the model runs. The default is the fastest.
    """
    llm, generation = coerce(LLMSettings, llm), coerce(GenerationSettings, generation)
    output = Path(output).expanduser()
    require_format(output)
    require_new(output)
    if (aside := output.with_suffix(f".set_aside{output.suffix}")).exists():
        raise InputError(f"{aside} exists already. Remove it, or name another --output.")
    label = _resolve(labeller)
    questions = load_questions(data)

    # Slow to import, so a bad file is reported first.
    from layermix.core.devices import best_device
    from layermix.llm.model import LanguageModel

    model = LanguageModel(llm, best_device(device), QUESTION_TEMPLATE)
    texts, kinds = [""] * len(questions.rows), [""] * len(questions.rows)
    with journal_for(output) as journal:
        for row, text, cut_off in _answer(model, questions.rows, generation, seed, journal):
            question, references = questions.rows[row].question, questions.references[row]
            texts[row] = text
            kinds[row] = CUT_OFF if cut_off else _judge(label, question, text, references)

        kept, others = _tables(model, questions, texts, kinds)
        tables = ({aside: others} if others["reason"] else {}) | {output: kept}
        for path, columns in tables.items():  # so that a failure leaves neither
            write_table(journal.folder / path.name, columns)
        for path in tables:
            (journal.folder / path.name).replace(path)
    return Answers(Counter(kinds), output, aside if aside in tables else None)


def _resolve(labeller: str | Labeller | None) -> Labeller:
    try:
        found = pkgutil.resolve_name(labeller) if isinstance(labeller, str) else labeller
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot import --labeller {labeller} ({error}). Use module.function."
        ) from error
    if not (found is None or callable(found)):
        raise InputError(f"--labeller {labeller} is not a function. Use module.function.")
    return found or lacks_reference


def _answer(
    model: "LanguageModel",
    rows: Sequence[Row],
    settings: GenerationSettings,
    seed: int,
    journal: Journal,
) -> Iterator[tuple[int, str, bool]]:
    """Each row's number, its answer, and whether that was cut off."""
    from layermix.llm.generation import Generator, plan_prompts

    # Without a chat template, a model goes on to the next question.
    if settings.single_line is None:
        settings = replace(settings, single_line=model.encoder.format == "plain")
    ids, generator = (
        model.encoder.encode_prompts(rows, settings.max_new_tokens),
        Generator(model, settings),
    )

    def answer(piece: list[int], number: int) -> list[tuple[str, bool]]:
        answers = generator([ids[row] for row in piece], seed * 2**20 + number, bar.update)
        return [(answer.text, answer.cut_off) for answer in answers]

    with tqdm(desc="Answering", total=len(ids), unit="answer", delay=3, mininterval=1) as bar:
        for number, piece in enumerate(plan_prompts(ids, BATCHES_A_PIECE * settings.batch_size)):
            key = model.origin, settings, seed, number, [ids[row].tolist() for row in piece]
            done = bar.n + len(piece)
            answers = journal.recall(key, partial(answer, piece, number))
            bar.update(done - bar.n)
            for row, (text, cut_off) in zip(piece, answers, strict=True):
                yield row, text, cut_off


def _judge(labeller: Labeller, question: str, answer: str, references: Sequence[str]) -> str:
    if not answer:
        return "empty"
    try:
        label = labeller(question, answer, references)
    except Exception as error:
        raise InputError(
            f"--labeller failed on the answer to {question!r}: {error!r}. The answers so far are "
            "kept."
        ) from error
    if label not in (None, False, True):
        raise InputError(
            f"--labeller returned {label!r}. Return True (hallucinated), False or None."
        )
    if label is not None and not label:  # a hedge that goes on to the right answer is one
        return FACTUAL
    return "refusal" if is_refusal(answer) else HALLUCINATED if label else "undecided"


def _tables(
    model: "LanguageModel", questions: Questions, texts: list[str], kinds: list[str]
) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
    """The columns of the labelled answers, and of those set aside."""
    rows, encoder = questions.rows, model.encoder
    # Prompts are written as the model read them, so that training sees the same text.
    prompts: list[Any] = [encoder.wrap(row.question) for row in rows]
    if encoder.format == "chat" and not all(isinstance(row.prompt, str) for row in rows):
        prompts = [
            [{"role": "user", "content": text}]
            if isinstance(row.prompt, str)
            else [turn._asdict() for turn in row.prompt]
            for row, text in zip(rows, prompts, strict=True)
        ]
    ours: dict[str, list[Any]] = {"prompt": prompts}
    if any(row.context for row in rows):
        ours["context"] = [row.context for row in rows]
    ours |= {"response": texts, "references": questions.references}
    # Training must not take a column that the model never read for one of its inputs or labels.
    roles = "prompt", "context", "response", "label", "spans"
    taken = {name for role in roles for name in (*USUAL_NAMES[role], *OTHER_NAMES[role])}

    def table(last: dict[str, list[Any]], kept: bool) -> dict[str, list[Any]]:
        chosen = [row for row, kind in enumerate(kinds) if (kind in KEPT) == kept]
        columns = join_columns(questions.extras, ours | last, taken)
        return {name: [cells[row] for row in chosen] for name, cells in columns.items()}

    labels = [kind == HALLUCINATED for kind in kinds]
    return table({"hallucinated": labels}, kept=True), table({"reason": kinds}, kept=False)

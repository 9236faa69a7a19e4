"""Training rows from the model's own answers."""

import pkgutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from layermix.commands.job import Frame, Options
from layermix.commands.outputs import journal_for, require_new
from layermix.core.errors import InputError
from layermix.core.files import cache_root
from layermix.core.options import coerce
from layermix.llm.settings import (
    ENTAILMENT_MODEL,
    GenerationSettings,
    LLMSettings,
    SamplingSettings,
)
from layermix.sources.labeller import CUT_OFF, HALLUCINATED, KEPT, Labeller, lacks_reference
from layermix.sources.named import QUESTION_TEMPLATE
from layermix.sources.questions import QuestionSettings, load_questions
from layermix.sources.tables import require_format
from layermix.sources.writing import write_table
lazy from layermix.commands.answering import Answerer
lazy from layermix.core.devices import best_device
lazy from layermix.core.processes import Processes
lazy from layermix.llm.entailment import Entailment
lazy from layermix.llm.model import LanguageModel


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
    entailment_model: str = ENTAILMENT_MODEL,
    llm: LLMSettings | Options | str | None = None,
    generation: GenerationSettings | Options | None = None,
    sampling: SamplingSettings | Options | None = None,
    seed: int = 0,
    device: str | None = None,
    cache_dir: str | Path | None = None,
) -> Answers:
    """Have the model answer questions, and label its answers against the references.

    Args:
        data: The questions, with their reference answers and any context.
        output: A new table, usually .jsonl. Answers that get no label go to one beside it.
        labeller: The default matches whole words, and `entailment` asks the entailment model. Or
            a function(question, answer, references), or its import path, that returns True for
            hallucinated, False for factual, or None to set the answer aside.
        entailment_model: A hub id or a folder, for that labeller and for the samples' entropy.
        llm: The language model, and how text reaches it.
        generation: How the model answers.
        sampling: More answers to each labelled question.
        seed: Seeds sampling.
        device: Where the models run. The default is the fastest.
        cache_dir: Default: $LAYERMIX_CACHE, else the user's cache folder.
    """
    llm, generation = coerce(LLMSettings, llm), coerce(GenerationSettings, generation)
    sampling = coerce(SamplingSettings, sampling)
    output = Path(output).expanduser()
    require_format(output)
    require_new(output)
    if (aside := output.with_suffix(f".set_aside{output.suffix}")).exists():
        raise InputError(f"{aside} exists already. Remove it, or name another --output.")
    label = None if labeller == "entailment" else _resolve(labeller)
    questions = load_questions(data)

    # Slow to import, so a bad file is reported first.
    model = LanguageModel(llm, best_device(device), QUESTION_TEMPLATE, cache_dir)
    judge = None
    if label is None or (sampling.n and sampling.entropy):
        judge = Entailment(entailment_model, cache_root(cache_dir), Processes(model.device))
    answerer = Answerer(model, questions, generation, sampling, seed, judge)
    with journal_for(output) as journal:
        texts, kinds = answerer.answer(label, journal)
        kept = [row for row, kind in enumerate(kinds) if kind in KEPT]
        others = [row for row, kind in enumerate(kinds) if kind not in KEPT]
        added = answerer.sample(kept, journal)
        added["hallucinated"] = [kinds[row] == HALLUCINATED for row in kept]

        tables = {output: answerer.table(kept, texts, added)}
        if others:
            reasons = {"reason": [kinds[row] for row in others]}
            tables = {aside: answerer.table(others, texts, reasons), **tables}
        for path, columns in tables.items():  # so that a failure leaves neither
            write_table(journal.folder / path.name, columns)
        for path in tables:
            (journal.folder / path.name).replace(path)
    return Answers(Counter(kinds), output, aside if others else None)


def _resolve(labeller: str | Labeller | None) -> Labeller:
    try:
        found = pkgutil.resolve_name(labeller) if isinstance(labeller, str) else labeller
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot import --labeller {labeller} ({error}). Use entailment or module.function."
        ) from error
    if not (found is None or callable(found)):
        raise InputError(f"--labeller {labeller} is not a function. Use module.function.")
    return found or lacks_reference

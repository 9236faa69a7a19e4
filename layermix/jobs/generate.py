"""Training rows from the model's own answers."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from layermix.commands.outputs import journal_for
from layermix.core.errors import InputError
from layermix.llm.generation import Generator, plan_prompts
from layermix.llm.model import LanguageModel
from layermix.llm.settings import GenerationSettings
from layermix.sources.columns import USUAL_NAMES
from layermix.sources.questions import Questions, is_refusal
from layermix.sources.tables import join_columns
from layermix.sources.writing import write_table

Labeller = Callable[[str, str, Sequence[str]], bool | None]
"""From a question, an answer and the references: True if hallucinated, None to set it aside."""
KEPT = ("factual", "hallucinated")


def set_aside_path(output: Path) -> Path:
    return output.with_suffix(f".set_aside{output.suffix}")


def generate(
    model: LanguageModel,
    questions: Questions,
    settings: GenerationSettings,
    labeller: Labeller,
    seed: int,
    output: Path,
) -> Counter[str]:
    """Write the labelled answers to `output` and the others beside it, and count each kind."""
    if (
        settings.single_line is None
    ):  # without a chat template, a model goes on to the next question
        settings = replace(settings, single_line=model.encoder.format == "plain")
    ids = model.encoder.encode_prompts(questions.rows, settings.max_new_tokens)
    generator, answers, kinds = Generator(model, settings), [""] * len(ids), [""] * len(ids)

    def answer(batch: list[np.ndarray], seed: int) -> list[str]:
        return [generated.text for generated in generator(batch, seed)]

    with journal_for(output) as journal:
        for number, rows in enumerate(
            tqdm(plan_prompts(ids, settings.batch_size), "Answering", delay=3)
        ):
            batch = [ids[row] for row in rows]
            key = model.origin, settings, seed, number, [prompt.tolist() for prompt in batch]
            texts = journal.recall(key, partial(answer, batch, seed * 2**20 + number))
            for row, text in zip(rows, texts, strict=True):
                answers[row] = text
                kinds[row] = _judge(
                    labeller, questions.rows[row].question, text, questions.references[row]
                )

        # Prompts are written as the model read them, so that training sees the same text.
        prompts = [
            model.encoder.wrap(r.prompt)
            if isinstance(r.prompt, str)
            else [m._asdict() for m in r.prompt]
            for r in questions.rows
        ]
        if not all(isinstance(prompt, str) for prompt in prompts):
            prompts = [
                [{"role": "user", "content": p}] if isinstance(p, str) else p for p in prompts
            ]
        shared: dict[str, Any] = {
            "prompt": prompts,
            "response": answers,
            "references": questions.references,
        }
        taken = {name for role in ("prompt", "response", "label") for name in USUAL_NAMES[role]}
        labels: dict[str, Any] = {"hallucinated": [kind == "hallucinated" for kind in kinds]}
        for path, last in [(set_aside_path(output), {"reason": kinds}), (output, labels)]:
            columns = join_columns(questions.extras, shared | last, taken)
            rows = [row for row, kind in enumerate(kinds) if (kind in KEPT) == (path == output)]
            if rows or path == output:
                write_table(
                    path, {name: [cells[row] for row in rows] for name, cells in columns.items()}
                )
    return Counter(kinds)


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
    if label is None:
        return "undecided"
    # A hedge that goes on to give the right answer is an answer.
    return "refusal" if label and is_refusal(answer) else KEPT[int(label)]

"""The work of `generate`: answering, labelling, sampling, and the columns that hold the results."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from layermix.core.errors import InputError
from layermix.core.files import Journal
from layermix.llm.meanings import Judge, lack_references, semantic_entropy
from layermix.llm.model import LanguageModel
from layermix.llm.sampled import readable
from layermix.llm.sampling import answer_each
from layermix.llm.settings import GenerationSettings, SamplingSettings
from layermix.sources.columns import OTHER_NAMES, USUAL_NAMES
from layermix.sources.labeller import CUT_OFF, EMPTY, Labeller, kind_of
from layermix.sources.questions import Questions
from layermix.sources.tables import join_columns

# Training must not take a column that the model never read for one of its inputs or labels.
TAKEN = {
    name
    for role in ("prompt", "context", "response", "label", "spans")
    for name in (*USUAL_NAMES[role], *OTHER_NAMES[role])
}

log = logging.getLogger(__name__)


class Answerer:
    """Questions bound to a model. `judge` is there if labels or entropies need it."""

    def __init__(
        self,
        model: LanguageModel,
        questions: Questions,
        generation: GenerationSettings,
        sampling: SamplingSettings,
        seed: int,
        judge: Judge | None,
    ) -> None:
        # Without a chat template, a model goes on to the next question.
        if generation.single_line is None:
            generation = replace(generation, single_line=model.encoder.format == "plain")
        self.model, self.questions, self.seed, self.judge = model, questions, seed, judge
        self.generation, self.sampling = generation, sampling
        room = max(generation.max_new_tokens, sampling.max_new_tokens or 0)
        self._ids = model.encoder.encode_prompts(questions.rows, room)
        # Prompts are written as the model read them, so that training sees the same text.
        self._wrapped = [model.encoder.wrap(row.question) for row in questions.rows]

    def answer(self, labeller: Labeller | None, journal: Journal) -> tuple[list[str], list[str]]:
        """Each question's answer and its kind. With no `labeller`, the judge labels them."""
        asked, references = [row.question for row in self.questions.rows], self.questions.references
        texts, kinds = [""] * len(asked), [""] * len(asked)
        for row, (one,) in answer_each(self.model, self._ids, self.generation, self.seed, journal):
            texts[row] = one.text
            if one.cut_off or not one.text:
                kinds[row] = CUT_OFF if one.cut_off else EMPTY
            elif labeller:  # at once, so that a faulty one is found early
                label = _label(labeller, asked[row], one.text, references[row])
                kinds[row] = kind_of(one.text, label)
        if self.judge and (rows := [row for row, kind in enumerate(kinds) if not kind]):
            cases = [(asked[row], texts[row], references[row]) for row in rows]
            for row, label in zip(rows, lack_references(cases, self.judge), strict=True):
                kinds[row] = kind_of(texts[row], label)
        return texts, kinds

    def sample(self, rows: Sequence[int], journal: Journal) -> dict[str, list[Any]]:
        """The columns of these rows' samples, if any were asked for."""
        if not (n := self.sampling.n):
            return {}
        prompts = [self._ids[row] for row in rows]
        settings = self.sampling.applied_to(self.generation)
        by_number = dict(answer_each(self.model, prompts, settings, self.seed, journal, n))
        drawn = [by_number[number] for number in range(len(rows))]
        columns: dict[str, list[Any]] = {
            "samples": [[one.text for one in own] for own in drawn],
            "sample_log_probabilities": [
                [[round(value, 4) for value in one.log_probabilities] for one in own]
                for own in drawn
            ],
            "sample_cut_off": [[one.cut_off for one in own] for own in drawn],
        }
        if cut_off := sum(map(sum, columns["sample_cut_off"])):
            log.warning(
                "%d of %d samples were cut off at %d tokens (--sampling.max_new_tokens), and "
                "count as they are.",
                cut_off,
                n * len(rows),
                settings.max_new_tokens,
            )
        if self.judge and self.sampling.entropy:
            self.model.unload()
            asked = [self._wrapped[row] for row in rows]
            samples = list(map(readable, columns["samples"]))
            columns["entropy"] = semantic_entropy(asked, samples, self.judge).tolist()
        return columns

    def table(
        self, rows: Sequence[int], texts: list[str], added: Mapping[str, list[Any]]
    ) -> dict[str, Sequence[Any]]:
        """The user's columns of these rows, then their questions and answers, then `added`."""
        ours: dict[str, list[Any]] = {"prompt": self._prompts()}
        if any(contexts := [row.context for row in self.questions.rows]):
            ours["context"] = contexts
        ours |= {"response": texts, "references": self.questions.references}

        def take(columns: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
            return {name: [cells[row] for row in rows] for name, cells in columns.items()}

        return join_columns(take(self.questions.extras), {**take(ours), **added}, TAKEN)

    def _prompts(self) -> list[Any]:
        """All as text or, if any is a chat that the model read as one, all as messages."""
        rows = self.questions.rows
        if self.model.encoder.format != "chat" or all(isinstance(row.prompt, str) for row in rows):
            return self._wrapped
        return [
            [{"role": "user", "content": text}]
            if isinstance(row.prompt, str)
            else [turn._asdict() for turn in row.prompt]
            for row, text in zip(rows, self._wrapped, strict=True)
        ]


def _label(labeller: Labeller, question: str, answer: str, references: list[str]) -> bool | None:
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
    return label

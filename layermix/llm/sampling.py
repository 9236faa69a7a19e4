"""Answering many prompts, once or several times each, so that a killed run can resume."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from layermix.core.files import Journal, digest
from layermix.llm.generation import Generator, plan_prompts
from layermix.llm.model import LanguageModel
from layermix.llm.settings import GenerationSettings

# A kill loses at most one piece of the work, and each piece ends on a batch that runs empty.
BATCHES_A_PIECE = 8


class Written(NamedTuple):
    """What is kept of an answer. Only a sample has the log-probabilities of its tokens."""

    text: str
    cut_off: bool
    log_probabilities: Sequence[float]


def answer_each(
    model: LanguageModel,
    prompts: Sequence[np.ndarray],
    settings: GenerationSettings,
    seed: int,
    journal: Journal,
    n: int = 1,
) -> Iterator[tuple[int, list[Written]]]:
    """Each prompt's number and its `n` answers, longest prompt first."""
    generator = Generator(model, settings, log_probabilities=n > 1)
    pieces = plan_prompts(prompts, max(1, BATCHES_A_PIECE * settings.batch_size // n))

    def write(piece: list[int], number: int) -> list[Any]:
        # Samples must not share their random numbers with the answer that they are to check.
        own_seed = int(digest((seed, number, n))[:15], 16)
        answers = generator([prompts[row] for row in piece for _ in range(n)], own_seed, bar.update)
        return [(one.text, one.cut_off, one.log_probabilities) for one in answers]

    title = "Sampling" if n > 1 else "Answering"
    with tqdm(desc=title, total=n * len(prompts), unit="answer", delay=3, mininterval=1) as bar:
        for number, piece in enumerate(pieces):
            key = model.origin, settings, seed, number, n, [prompts[row].tolist() for row in piece]
            done = bar.n + n * len(piece)
            written = [Written(*one) for one in journal.recall(key, partial(write, piece, number))]
            bar.update(done - bar.n)
            for at, row in enumerate(piece):
                yield row, written[at * n : (at + 1) * n]

"""Whether answers say the same. The entailment model is asked only where their words differ."""

from collections.abc import Sequence
from itertools import compress
from typing import Protocol

import numpy as np

from layermix.core.rows import number
from layermix.core.sentences import sentences
from layermix.sources.labeller import lacks_reference, without_reasoning

Pair = tuple[str, str]
"""A premise and a hypothesis."""


class Judge(Protocol):
    def entails(self, pairs: Sequence[Pair]) -> np.ndarray: ...

    def contradiction(self, pairs: Sequence[Pair]) -> np.ndarray: ...


def cluster(
    questions: Sequence[str], samples: Sequence[Sequence[str]], judge: Judge
) -> list[np.ndarray]:
    """For each question, the number of each sample's meaning (Kuhn et al. 2023).

    The first sample without a meaning founds one, and those join it that entail it both ways. All
    questions take each such step together, so that the judge gets large batches.
    """
    wordings = [number([_wording(text) for text in own]) for own in samples]
    texts = [
        [f"{question} {own[int(at)]}".strip() for at in np.unique(numbers, return_index=True)[1]]
        for question, own, numbers in zip(questions, samples, wordings, strict=True)
    ]
    meanings = [np.arange(len(own)) for own in texts]  # each wording's founder
    unplaced = [list(range(len(own))) for own in texts]
    while any(unplaced):
        founders = {row: rest.pop(0) for row, rest in enumerate(unplaced) if rest}
        candidates = [(row, other) for row in founders for other in unplaced[row]]
        pairs = [(texts[row][founders[row]], texts[row][other]) for row, other in candidates]
        one_way = np.flatnonzero(judge.entails(pairs))
        for at in one_way[judge.entails([pairs[at][::-1] for at in one_way])]:
            row, other = candidates[at]
            meanings[row][other] = founders[row]
            unplaced[row].remove(other)
    return [number(own[at].tolist()) for own, at in zip(meanings, wordings, strict=True)]


def semantic_entropy(
    questions: Sequence[str], samples: Sequence[Sequence[str]], judge: Judge
) -> np.ndarray:
    """(question,) the entropy of the frequencies of its samples' meanings, in nats."""
    # Sorted, so that equal frequencies tie exactly.
    shares = (np.sort(np.bincount(own)) / len(own) for own in cluster(questions, samples, judge))
    return np.array([(own * np.log(1 / own)).sum() for own in shares])


def inconsistency(
    answers: Sequence[str], samples: Sequence[Sequence[str]], judge: Judge
) -> np.ndarray:
    """(answer,) how likely a sample is to contradict one of its sentences, on average."""
    pairs: list[Pair] = []
    owners, counts = [], []
    for row, (answer, own) in enumerate(zip(answers, samples, strict=True)):
        claims = [answer[start:end] for start, end in sentences(answer)]
        counts.append(len(claims) * len(own))
        for sample in own:
            repeated = [_wording(sample[start:end]) for start, end in sentences(sample)]
            new = [claim for claim in claims if _wording(claim) not in repeated]
            pairs += [(sample, claim) for claim in new]
            owners += [row] * len(new)
    totals = np.bincount(np.array(owners, int), judge.contradiction(pairs), len(answers))
    return totals / np.array(counts)


def lack_references(
    cases: Sequence[tuple[str, str, Sequence[str]]], judge: Judge
) -> list[bool | None]:
    """For each question, answer and references: whether the answer entails none of them.

    It is None where the answer's words assert one all the same.
    """
    pairs: list[Pair] = []
    owners, factual = [], set()
    for row, (question, written, references) in enumerate(cases):
        answer = without_reasoning(written)
        if _wording(answer) in map(_wording, references):
            factual.add(row)
        else:
            pairs += [(f"{question} {answer}", f"{question} {one}") for one in references]
            owners += [row] * len(references)
    factual.update(compress(owners, judge.entails(pairs)))
    return [
        False if row in factual else None if lacks_reference(*case) is False else True
        for row, case in enumerate(cases)
    ]


def _wording(text: str) -> str:
    """The same for texts that differ only in case, spacing or a final full stop."""
    return " ".join(text.casefold().split()).removesuffix(".")

"""What the text alone gives away. A probe is only as good as its margin over these."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np
import torch
from scipy.sparse import csr_matrix
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.linear_model import LogisticRegression

from layermix.core.overlap import WORD
from layermix.core.rows import Row
from layermix.numerics.metrics import auroc
from layermix.numerics.solver import fit_logistic

LONGEST_NGRAM = 3


def text_controls(
    rows: Sequence[Row], labels: np.ndarray, trains: np.ndarray, tests: np.ndarray
) -> dict[str, np.ndarray]:
    """(row,) held-out scores of `length`, `tfidf` and, where there is a context, `overlap`.

    `trains` and `tests` are (fold, row) masks. A row that no fold tests gets NaN.
    """
    responses = [row.answer for row in rows]
    if not any(responses):
        return {}
    # Punctuation counts as words: a closing full stop gives away much of HaluEval.
    vectorizer = CountVectorizer(ngram_range=(1, 2), token_pattern=rf"{WORD.pattern}|\S")
    lengths = np.array([len(response.split()) for response in responses], dtype=float)
    controls: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
        "length": partial(_signed, lengths),
        "tfidf": partial(_tfidf, vectorizer.fit_transform(responses)),
    }
    if any(row.context for row in rows):
        controls["overlap"] = partial(_regressed, _missing_from_context(rows))

    scores = {name: np.full(len(rows), np.nan) for name in controls}
    for train, test in zip(trains, tests, strict=True):
        for name, control in controls.items():
            scores[name][test] = control(labels, train)[test]
    return scores


def _signed(values: np.ndarray, labels: np.ndarray, train: np.ndarray) -> np.ndarray:
    """The values, with the sign that the training rows favour."""
    area = auroc(torch.from_numpy(values[train]), torch.from_numpy(labels[train]))
    return values if area >= 0.5 else -values


def _tfidf(counts: csr_matrix, labels: np.ndarray, train: np.ndarray) -> np.ndarray:
    # Counted once, then cut down to the vocabulary that the training rows have.
    known = counts[:, counts[train].getnnz(axis=0) > 0]
    features = TfidfTransformer(sublinear_tf=True).fit(known[train]).transform(known)
    model = LogisticRegression(alpha=0.1, solver="newton-cg")
    return model.fit(features[train], labels[train]).decision_function(features)


def _regressed(features: np.ndarray, labels: np.ndarray, train: np.ndarray) -> np.ndarray:
    masks = torch.tensor(train)[:, None]
    return fit_logistic(torch.tensor(features), torch.tensor(labels), masks, 1).logits[:, 0].numpy()


def _missing_from_context(rows: Sequence[Row]) -> np.ndarray:
    """(row, feature) the share and count of each kind of piece that only the response has."""

    @lru_cache(maxsize=256)  # responses to one context usually stand together
    def given(question: str, context: str) -> list[set[tuple[str, ...]]]:
        return [set(pieces) for pieces in _pieces(f"{question}\n{context}")]

    features = np.empty((len(rows), LONGEST_NGRAM + 1, 2))
    for index, row in enumerate(rows):
        kinds = zip(_pieces(row.answer), given(row.question, row.context), strict=True)
        for kind, (pieces, known) in enumerate(kinds):
            missing = sum(piece not in known for piece in pieces)
            features[index, kind] = missing / max(len(pieces), 1), np.log1p(missing)
    return features.reshape(len(rows), -1)


def _pieces(text: str) -> list[list[tuple[str, ...]]]:
    """A text's numbers, its words, and its longer n-grams by length."""
    words = WORD.findall(text.casefold())
    ngrams = [
        list(zip(*(words[start:] for start in range(length)), strict=False))
        for length in range(1, LONGEST_NGRAM + 1)
    ]
    return [[(number,) for number in re.findall(r"\d+", text)], *ngrams]

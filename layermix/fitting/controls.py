"""What the text alone gives away. A probe is only as good as its margin over these."""

from collections.abc import Sequence

import numpy as np
import torch
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.linear_model import LogisticRegression

from layermix.numerics.metrics import auroc


def length_scores(responses: Sequence[str], labels: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """(row,) the response's word count, with the sign that the training rows favour."""
    words = torch.tensor([float(len(response.split())) for response in responses])
    trains = torch.from_numpy(folds != np.arange(folds.max() + 1)[:, None])
    signs = torch.where(auroc(words, torch.from_numpy(labels), trains) >= 0.5, 1, -1)
    return (words * signs[folds]).numpy()


def tfidf_scores(responses: Sequence[str], labels: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """(row,) out-of-fold logits of logistic regression on the response's words and word pairs."""
    # Punctuation counts as words: a closing full stop gives away much of HaluEval.
    vectorizer = CountVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]")
    counts, scores = vectorizer.fit_transform(responses), np.empty(len(labels))
    for fold in range(folds.max() + 1):
        train, test = folds != fold, folds == fold
        # Counted once, then cut down to the vocabulary that the training rows have.
        known = counts[:, counts[train].getnnz(axis=0) > 0]
        features = TfidfTransformer(sublinear_tf=True).fit(known[train]).transform(known)
        model = LogisticRegression(C=10, solver="liblinear", random_state=0)
        scores[test] = model.fit(features[train], labels[train]).decision_function(features[test])
    return scores

"""The script that a careful researcher would write, with transformers and scikit-learn alone.

As a program: python -m benchmarks.plain ROWS.jsonl MODEL DTYPE STATES.npy
"""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

BATCH = 32


def padded_batches(
    rows: Sequence[Sequence[int]], size: int = BATCH
) -> Iterator[tuple[list[int], Any, Any]]:
    """Length-sorted batches, padded on the right: their rows, ids and last positions."""
    import torch

    order = sorted(range(len(rows)), key=lambda row: len(rows[row]))
    for start in range(0, len(order), size):
        batch = order[start : start + size]
        ids = torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(rows[row]).long() for row in batch], True
        )
        yield batch, ids, torch.tensor([len(rows[row]) - 1 for row in batch])


def last_states(network: Any, rows: Sequence[Sequence[int]], size: int = BATCH) -> np.ndarray:
    """(row, layer, width). Given the decoder alone, no output head runs."""
    import torch

    config = network.config
    states = np.empty((len(rows), config.num_hidden_layers, config.hidden_size), np.float32)
    with torch.inference_mode():
        for batch, ids, last in padded_batches(rows, size):
            layers = network(
                ids.to(network.device), use_cache=False, output_hidden_states=True
            ).hidden_states
            states[batch] = (
                torch.stack([h[range(len(batch)), last] for h in layers[1:]], 1).float().cpu()
            )
    return states


def probabilities(
    x: np.ndarray, labels: np.ndarray, train: np.ndarray, test: np.ndarray
) -> np.ndarray:
    model = make_pipeline(StandardScaler(), LogisticRegression(alpha=1000, max_iter=1000))
    return model.fit(x[train], labels[train]).predict_proba(x[test])[:, 1]


def nested_layermix(states: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> float:
    """The outer folds' mean AUROC. Then the layers are chosen and fitted on all rows, as we do."""
    layers = np.ascontiguousarray(states.swapaxes(0, 1))

    def splits(rows: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        folds = StratifiedGroupKFold(5, shuffle=True, random_state=0).split(
            rows, labels[rows], groups[rows]
        )
        return [(rows[train], rows[test]) for train, test in folds]

    def layermix(train: np.ndarray, test: np.ndarray) -> np.ndarray:
        inner = splits(train)
        merit = [
            sum(roc_auc_score(labels[b], probabilities(x, labels, a, b)) for a, b in inner)
            for x in layers
        ]
        return np.mean(
            [probabilities(layers[k], labels, train, test) for k in np.argsort(merit)[-5:]], axis=0
        )

    rows = np.arange(len(labels))
    areas = [roc_auc_score(labels[test], layermix(train, test)) for train, test in splits(rows)]
    layermix(rows, rows)
    return float(np.mean(areas))


def main(source: str, model: str, dtype: str, stored: str) -> None:
    rows = [json.loads(line) for line in Path(source).read_text().splitlines()]
    if not Path(stored).exists():
        from transformers import AutoModel, AutoTokenizer

        ids = AutoTokenizer.from_pretrained(model)(
            [f"{r['prompt']} {r['response']}" for r in rows]
        )["input_ids"]
        np.save(stored, last_states(AutoModel.from_pretrained(model, dtype=dtype), ids))
    labels, groups = (np.array([row[key] for row in rows]) for key in ("hallucinated", "group"))
    print(f"AUROC {nested_layermix(np.load(stored), labels, groups):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])

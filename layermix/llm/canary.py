"""Recognising a model by what it computes, whatever files or precision it came from.

A canary holds, for each layer, a few fixed projections of the states of a few fixed rows.
Projections keep distances, and they are linear, so the difference between two neighbouring layers'
values is what that block added. Stored canaries depend on the rows, their
cut and the projections, so those must never change.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from layermix.llm.extractor import Extractor

ROWS = (
    "The river leaves the mountains in spring and crosses a wide plain before it meets the sea, "
    "where a small town has grown up around the harbour.",
    "Question: how many minutes are there in three and a half hours? Answer: there are 210 "
    "minutes, because each hour has sixty of them.",
    "She opened the letter, read it twice, and told her brother that their aunt would arrive on "
    "Tuesday with two cats and a piano.",
)
TOKENS, PROJECTIONS = 24, 16
SKIPPED = 4  # a row's first tokens are attention sinks, whose huge states would drown the rest

QUANTISATION = 0.6
"""How far a quantised copy may move the states, as a share of their size."""


def encode(tokenizer: Any) -> list[list[int]]:
    """The rows' ids, cut to one length."""
    rows = tokenizer(list(ROWS), add_special_tokens=False)["input_ids"]
    length = min(TOKENS, *map(len, rows))
    return [row[:length] for row in rows]


@torch.inference_mode()
def block_outputs(
    extractor: Extractor, ids: list[list[int]], layers: Sequence[int]
) -> torch.Tensor:
    """(layer, row, token, width) states of rows of one length, from a plain pass."""
    states: dict[int, torch.Tensor] = {}
    with extractor.watching(layers, states.__setitem__):
        extractor.decoder(input_ids=torch.tensor(ids, device=extractor.device), use_cache=False)
    return torch.stack([states[layer] for layer in layers])


def compute(extractor: Extractor, ids: list[list[int]]) -> list[float]:
    """(layer × projection,) values, or none if the states are not finite."""
    states = block_outputs(extractor, ids, range(len(extractor.blocks)))
    read = states[:, :, SKIPPED:].flatten(1).float().cpu()
    # numpy promises that RandomState's stream never changes.
    signs = np.random.RandomState(0).randint(2, size=(read.shape[1], PROJECTIONS), dtype=np.int8)
    values = read @ torch.from_numpy(2 * signs - 1).float()
    return [float(f"{v:.6g}") for v in values.flatten().tolist()] if values.isfinite().all() else []


def rounding(*dtypes: str) -> float:
    """How far the same weights may move the states between machines and these precisions."""
    return 0.01 if set(dtypes) == {"float32"} else 0.12


class Change(NamedTuple):
    """The largest relative change in any layer's states, and in what any block adds to them."""

    states: float
    blocks: float

    def is_within(self, tolerance: float) -> bool:
        # A block that adds little can be swapped and barely move the states. What it adds then
        # changes by about its whole size.
        return self.states <= tolerance and self.blocks <= min(0.8, 4 * tolerance)

    def __str__(self) -> str:
        if np.isinf(self.states):
            return "its layers differ in number, or its states are not finite"
        return f"its states differ by up to {self.states:.0%}"


def compare(ours: Sequence[float], theirs: Sequence[float]) -> Change:
    if len(ours) != len(theirs):
        return Change(np.inf, np.inf)
    found, expected = np.reshape([ours, theirs], (2, -1, PROJECTIONS))
    states = np.stack([found - expected, expected])
    moved, size = np.linalg.norm(states, axis=2)
    added_moved, added = np.linalg.norm(np.diff(states, axis=1, prepend=0), axis=2)
    # What a block adds is known no better than the states are rounded.
    return Change(float((moved / size).max()), float((added_moved / (added + 0.02 * size)).max()))

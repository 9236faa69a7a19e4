"""From rows of text to the batches that a probe judges."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from layermix.core.sites import Site
from layermix.datamodules.batches import Batch
from layermix.datamodules.units import Units
from layermix.llm.attention import Prefixes
from layermix.llm.extractor import Extractor
from layermix.llm.passes import read_states, routing, with_windows
from layermix.llm.tokens import Tokens


def read_batches(
    extractor: Extractor,
    tokens: Sequence[Tokens],
    sites: Sequence[Site],
    prefixes: Prefixes | None = None,
) -> Iterator[tuple[list[int], list[Tensor]]]:
    """Yield row numbers, each with its (window, unit, site, width) states, once it has them all."""
    flat, owners = with_windows(tokens)
    batches = extractor.plan(flat, range(len(flat)), by_row=routing(sites, prefixes))
    held = defaultdict[int, dict[int, Tensor]](dict)
    for numbers, found in read_states(extractor, flat, batches, sites, prefixes=prefixes):
        hidden = torch.stack([found[site] for site in sites], dim=1)
        by_token = sites[0].pooling == "tokens"
        counts = [len(flat[n].ids) - flat[n].start if by_token else 1 for n in numbers]
        for number, states in zip(numbers, hidden.split(counts), strict=True):
            held[int(owners[number])][number] = states
        if ready := [row for row, own in held.items() if len(own) > len(tokens[row].windows)]:
            whole = [sorted(held.pop(row).items()) for row in ready]
            yield ready, [torch.stack([states for _, states in own]) for own in whole]


def as_batch(states: Sequence[Tensor], rows: Sequence[int], units: Units | None) -> Batch:
    """From each row's (window, unit, site, width), in the form that a data module gives."""
    batch = (
        {name: x.to(states[0].device) for name, x in units.batch(np.array(rows)).items()}
        if units
        else {}
    )
    windows = {at: own[1:].flatten(0, 1) for at, own in enumerate(states) if len(own) > 1}
    return {**batch, "hidden": torch.cat([own[0] for own in states]), "windows": windows}

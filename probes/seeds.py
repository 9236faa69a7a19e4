"""Seeded randomness for modules that can only draw on torch's own generator."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_lock = threading.RLock()


@contextmanager
def seeded(device: torch.device, *entropy: int) -> Iterator[None]:
    """Within the block, draws depend on `entropy` alone. After it, the generator is as it was."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    cards = [device.index or 0] if device.type == "cuda" else []
    with _lock, torch.random.fork_rng(cards):
        for generator in (
            torch.default_generator,
            *(torch.cuda.default_generators[n] for n in cards),
        ):
            generator.manual_seed(seed)
        yield

"""The paper's timing: score 32 layers of 5,000 × 4,096 by five-fold CV, then fit the best five."""

import numpy as np
import torch
from lightning.pytorch import Trainer

from benchmarks.harness import options, race
from layermix.core.devices import best_device
from layermix.core.processes import alone_on
from layermix.datamodules import ActivationDataModule
from layermix.fitting.launch import QUIET
from layermix.probes import LayerMix

if __name__ == "__main__":
    given, device = options(__doc__, rows=5000, layers=32, width=4096, rounds=3), best_device()
    # Real states are correlated, which makes a solver work; white noise would flatter it.
    labels = np.arange(given.rows) % 2
    mixing = torch.randn(512, given.width) / torch.arange(1, 513)[:, None] ** 0.5
    hidden = torch.empty(given.rows, given.layers, given.width, dtype=torch.bfloat16)
    for layer in range(given.layers):
        shift = 0.1 * np.sin(np.pi * layer / given.layers) * torch.from_numpy(labels)[:, None]
        hidden[:, layer] = (torch.randn(given.rows, 512) + shift) @ mixing + torch.randn(
            given.rows, given.width
        )
    data = ActivationDataModule(hidden, labels)

    def fit() -> LayerMix:
        Trainer(**QUIET | alone_on(device), max_epochs=1).fit(probe := LayerMix(), datamodule=data)
        return probe

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    (probe,) = race(
        f"{tuple(hidden.shape)}, from host memory, on {name}", {"LayerMix": fit}, given.rounds
    ).values()
    print(f"  layers {[site.layer for site in probe.sites]}")

"""Batches and private memory on a cache of 20,000 × 32 × 4,096 in bfloat16.

It needs Linux and 5 GB of disk.
"""

import multiprocessing
import re
import tempfile
import threading
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from safetensors import safe_open
from torch.utils.data import DataLoader, Dataset

from benchmarks.harness import options, race
from layermix.core.processes import Processes
from layermix.core.sites import Origin, Site
from layermix.datamodules import ActivationDataModule
from layermix.datamodules.cache import ActivationCache
from layermix.fitting.evaluation import Evaluation
from layermix.fitting.fitter import Fitter
from layermix.fitting.launch import QUIET
from layermix.probes import CLAP, MLP, LayerMix, Probe

ROWS, LAYERS, WIDTH, SHARD = 20_000, 32, 4096, 1000
SITES = [Site(layer) for layer in range(LAYERS)]
KEYS = [row.to_bytes(16) for row in range(ROWS)]
LABELS = np.arange(ROWS) % 2
ORIGIN = Origin("planted", None, "", "", "bfloat16", "plain", "{prompt}", 0)


def fill(root: Path) -> None:
    for start in range(0, ROWS, SHARD):
        hidden = torch.randn(1, SHARD, WIDTH).bfloat16()
        hidden = torch.cat([hidden.roll(layer, dims=2) for layer in range(LAYERS)])
        hidden[12:20, 1::2] += 0.03
        ActivationCache(root, ORIGIN).write(KEYS[start : start + SHARD], SITES, hidden)


def open_data(root: Path) -> ActivationDataModule:
    return ActivationDataModule(ActivationCache(root, ORIGIN).open(KEYS, SITES), LABELS)


class RowByRow(Dataset):
    """The usual way, given the same files already mapped."""

    def __init__(self, data: ActivationDataModule, sites: list[Site]) -> None:
        self.blocks = [block.hidden for block in data.activations.blocks]
        self.rows = data.validation_split()[0]
        self.places = data.activations.places.tolist()
        self.layers = slice(sites[0].layer, sites[-1].layer + 1)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = int(self.rows[index])
        block, position = self.places[row]
        return {
            "hidden": self.blocks[block][self.layers, position],
            "labels": LABELS[row],
            "groups": row,
            "rows": row,
        }


class SliceByRow(RowByRow):
    """The same through safetensors' own slices."""

    def __init__(self, data: ActivationDataModule, sites: list[Site], root: Path) -> None:
        super().__init__(data, sites)
        self.blocks = [
            safe_open(path, "pt").get_slice("hidden") for path in root.glob("*/*.safetensors")
        ]


def drain(batches: Iterable[Any]) -> int:
    return sum(len(batch["hidden"]) for batch in batches)


def batches(root: Path, probe: Probe) -> None:
    data = open_data(root)
    probe.attach(data)
    data.trainer = Trainer(**QUIET, accelerator="cpu")
    data.trainer.strategy.connect(probe)
    loaders = {
        "ActivationDataModule": data.train_dataloader(),
        "row by row, from mapped tensors": DataLoader(RowByRow(data, probe.sites), 128, True),
        "row by row, from safetensors slices": DataLoader(
            SliceByRow(data, probe.sites, root), 128, True
        ),
    }
    contenders = {name: partial(drain, loader) for name, loader in loaders.items()}
    counts = race(f"An epoch of batches of 128, {len(probe.sites)} of the layers", contenders)
    assert len(set(counts.values())) == 1


def memory(root: Path, name: str) -> None:
    """In a process of its own. Mapped cache pages are not private: the system can drop them."""
    peak, start = [0], time.perf_counter()

    def watch() -> None:
        while True:
            used = re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())
            peak[0] = max(peak[0], int(used[1]))
            time.sleep(0.01)

    threading.Thread(target=watch, daemon=True).start()
    data, fitter = (
        open_data(root),
        Fitter({"accelerator": "cpu"}, Processes(), 0, root / name / "work"),
    )
    if name == "LayerMix":
        evaluation = Evaluation(data, fitter)
        evaluation.cross_validate(LayerMix())
        fitter.fit(LayerMix(), data, evaluation.rank_all, "final")
    else:
        fitter.fit(CLAP(epochs=1), data, None, "final")
    print(
        f"\n{name}: {peak[0] * 1024 / 1e9:.2f} GB of private memory, "
        f"{time.perf_counter() - start:.0f} s",
        flush=True,
    )


if __name__ == "__main__":
    given = options(__doc__, only="batches memory")
    with tempfile.TemporaryDirectory() as folder:
        fill(root := Path(folder))
        for probe in (MLP(layer=16), CLAP()) if "batches" in given.only else ():
            batches(root, probe)
        for name in ("LayerMix", "CLAP") if "memory" in given.only else ():
            child = multiprocessing.get_context("spawn").Process(target=memory, args=(root, name))
            child.start()
            child.join()

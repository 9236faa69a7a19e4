"""Batches and private memory, on a large cache and on a long file of text.

The cache is 20,000 × 32 × 4,096 in bfloat16. The file has --megabytes of prompts, of which
--prompts differ (0 is all), and a tiny model reads it. It needs Linux and 5 GB of disk.
"""

import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch.utils.data import DataLoader, Dataset

import layermix
from benchmarks.harness import options, race
from layermix.core.sites import Origin, Site
from layermix.datamodules import ActivationDataModule
from layermix.datamodules.cache import ActivationCache
from layermix.datamodules.module import Order
from layermix.fitting.evaluation import Evaluation
from layermix.fitting.fitter import Fitter
from layermix.probes import CLAP, LayerMix
from layermix.sources.named import bundled_facts
from tests import tiny

ROWS, LAYERS, WIDTH, SHARD = 20_000, 32, 4096, 1000
SITES = [Site(layer) for layer in range(LAYERS)]
KEYS = [row.to_bytes(16) for row in range(ROWS)]
LABELS = np.arange(ROWS) % 2
PROMPT_WORDS = 20_000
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
        self.rows = data.split()[0]
        self.places = data.activations.places.tolist()
        self.layers = slice(sites[0].layer, sites[-1].layer + 1)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = int(self.rows[index])
        block, position, _ = self.places[row]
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


def batches(root: Path, sites: list[Site]) -> None:
    data = open_data(root)
    data.serve(Order(sites, 128))
    loaders = {
        "ActivationDataModule": data.train_dataloader(),
        "row by row, from mapped tensors": DataLoader(RowByRow(data, sites), 128, True),
        "row by row, from safetensors slices": DataLoader(SliceByRow(data, sites, root), 128, True),
    }
    contenders = {name: partial(drain, loader) for name, loader in loaders.items()}
    counts = race(f"An epoch of batches of 128, {len(sites)} of the layers", contenders)
    assert len(set(counts.values())) == 1


def nested_layermix(root: Path) -> None:
    data = open_data(root)
    Evaluation(data, Fitter()).cross_validate(LayerMix())
    Fitter().fit(LayerMix(), data)


def epoch_of_clap(root: Path) -> None:
    Fitter().fit(CLAP(epochs=1), open_data(root))


def write_prompts(path: Path, megabytes: int, distinct: int) -> None:
    """Rows of about 100 kB. Every response differs, so that the model reads every row."""
    words = np.array(" ".join(bundled_facts().columns["prompt"]).split())
    with path.open("w") as file:
        for row in count():
            if file.tell() >= megabytes * 10**6:
                return
            random = np.random.default_rng(row % distinct if distinct else row)
            prompt = " ".join(random.choice(words, PROMPT_WORDS).tolist())
            record = {"prompt": prompt, "response": f"Row {row}", "hallucinated": row % 2}
            print(json.dumps(record), file=file)


def long_file(root: Path, megabytes: int, distinct: int) -> None:
    write_prompts(source := root / "long.jsonl", megabytes, distinct)
    job = {"llm": {"name": tiny.save(root / "model"), "max_length": 128}, "cache_dir": root}
    layermix.train({"limit": 30}, output=root / "run", wandb={"mode": "disabled"}, **job)
    memory(f"extract, {megabytes} MB", partial(layermix.extract, source, **job))
    files = {"detector": root / "run", "output": root / "scored.jsonl"}
    memory(f"score, {megabytes} MB", partial(layermix.score, source, **files))


def memory(name: str, work: Callable[[], object]) -> None:
    """Print the peak private memory of `work`, in a process of its own.

    Mapped cache pages are not private: the system can drop them.
    """
    child = multiprocessing.get_context("spawn").Process(target=work)
    peak, start = 0, time.perf_counter()
    child.start()
    while child.is_alive():
        used = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{child.pid}/status").read_text())
        peak = max(peak, int(used[1]) * 1024 if used else 0)
        time.sleep(0.02)
    assert child.exitcode == 0
    seconds = time.perf_counter() - start
    print(f"\n{name}: {peak / 1e9:.2f} GB of private memory, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    given = options(__doc__, only="batches memory text", megabytes=1000, prompts=0)
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        if "batches" in given.only or "memory" in given.only:
            fill(root)
        if "batches" in given.only:
            batches(root, [Site(LAYERS // 2)])
            batches(root, SITES)
        if "memory" in given.only:
            memory("Nested LayerMix, and its final fit", partial(nested_layermix, root))
            memory("An epoch of CLAP", partial(epoch_of_clap, root))
        if "text" in given.only:
            long_file(root, given.megabytes, given.prompts)

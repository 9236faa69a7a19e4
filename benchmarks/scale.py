"""`train` on activations that do not fit in memory: private memory, growth, and accuracy.

The default is 200,000 × 8 × 4,096 in bfloat16, which needs Linux and 15 GB of disk.
"""

import json
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

import layermix
from benchmarks.harness import options
from benchmarks.streaming import memory
from layermix.numerics.kernels import raw_bytes
from layermix.probes import features

CHUNK, FACTORS = 1000, 16


def write_states(path: Path, rows: int, layers: int, width: int) -> None:
    """A safetensors file, a chunk at a time: a stream that each layer adds noise and signal to."""
    size, labels = 2 * rows * layers * width, (torch.arange(rows) % 2).byte()
    header = {
        "hidden": {"dtype": "BF16", "shape": [rows, layers, width], "data_offsets": [0, size]},
        "labels": {"dtype": "U8", "shape": [rows], "data_offsets": [size, size + rows]},
    }
    text = json.dumps(header).encode().ljust(512)
    noise = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    loadings, shifts = noise(FACTORS, width), noise(layers, width) / width**0.5
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for own in labels.split(CHUNK):
            updates = noise(len(own), layers, width) + own[:, None, None] * shifts
            updates[:, -1] *= 1 + own[:, None] / width**0.5  # for `icr`, which reads norms
            shared = noise(len(own), 1, FACTORS) @ loadings / FACTORS**0.5
            file.write(raw_bytes((shared + updates.cumsum(dim=1)).bfloat16()))
        file.write(raw_bytes(labels))


def train(source: Path, probe: str, output: Path, room: int) -> None:
    features.HOST_BYTES = room
    trainer, wandb = {"accelerator": "cpu"}, {"mode": "disabled"}
    layermix.train(source, probe=probe, output=output, trainer=trainer, wandb=wandb)


def measure(title: str, source: Path, probe: str, room: int) -> tuple[float, float]:
    """The seconds and the AUROC of a run whose fits may hold `room` bytes."""
    output, start = source.parent / title, time.perf_counter()
    memory(title, partial(train, source, probe, output, room))
    return time.perf_counter() - start, json.loads((output / "results.json").read_text())["auroc"]


def main() -> None:
    given = options(__doc__, rows=200_000, layers=8, width=4096, only="layermix layermix_plus icr")
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.safetensors"), Path(folder, "large.safetensors")
        few = given.rows // 10
        write_states(small, few, given.layers, given.width)
        write_states(large, given.rows, given.layers, given.width)
        for probe in given.only.split():
            room = features.HOST_BYTES
            short, held = measure(f"{probe}, {few} rows", small, probe, room)
            _, streamed = measure(f"{probe}, {few} rows streamed", small, probe, 0)
            long, whole = measure(f"{probe}, {given.rows} rows", large, probe, room)
            print(
                f"  {long / short:.1f}× the time for ten times the rows. AUROC {held:.4f} in "
                f"memory, {streamed:.4f} streamed, and {whole:.4f} on all rows."
            )


if __name__ == "__main__":
    main()

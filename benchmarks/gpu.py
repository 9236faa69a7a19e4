"""One table of what a GPU is for, on a random model of Llama 2 7B's shape, with no network.

It is meant for 40 GB of GPU memory. Without a GPU all is small, and the times mean little.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from benchmarks import plain
from benchmarks.extraction import extract
from benchmarks.harness import options
from layermix import Detector, LLMSettings, Row
from layermix.commands.methods import bundled_probe
from layermix.core.devices import best_device, fastest_dtype
from layermix.core.processes import Processes
from layermix.core.rows import Span
from layermix.datamodules import ActivationDataModule
from layermix.fitting.fitter import Fitter
from layermix.fitting.preparation import TextReader
from layermix.llm.model import LanguageModel
from layermix.probes import CLAP, LayerMix
from layermix.sources.examples import Examples
from layermix.sources.named import bundled_facts
from tests import tiny

PAPER_SECONDS = 35.0
ANSWERS = 6  # to each prompt
WORDS = " ".join(bundled_facts().columns["prompt"]).split()


class Size(NamedTuple):
    layers: int
    width: int
    rows: int
    """Of states to fit."""
    prompts: int
    """Short ones. A tenth as many have a context."""
    context_words: int


FULL, SMALL = Size(32, 4096, 5000, 200, 400), Size(6, 64, 400, 80, 60)


class Line(NamedTuple):
    task: str
    seconds: float
    against: str = ""
    their_seconds: float | None = None

    def __str__(self) -> str:
        own = f"{self.task:58}{self.seconds:9.3f}"
        if self.their_seconds is None:
            return own
        ratio = self.their_seconds / self.seconds
        return f"{own}  {self.against:28}{self.their_seconds:9.3f}{ratio:8.1f}×"


def timed(work: Callable[[], Any], rounds: int = 2) -> float:
    """The best time, so that the first round warms up."""
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def random_model(size: Size, device: torch.device, folder: Path) -> tuple[LanguageModel, Any]:
    """Its weights are made on the device, and only its config and tokenizer are written."""
    config = transformers.LlamaConfig(
        hidden_size=size.width,
        intermediate_size=size.width * 43 // 16,
        num_hidden_layers=size.layers,
        num_attention_heads=max(size.width // 128, 4),
        max_position_embeddings=4096,
    )
    config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    with device:
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=fastest_dtype(device))
    return LanguageModel(LLMSettings(str(folder)), device, loaded=network), network


def random_rows(prompts: int, context_words: int, sentences: int) -> list[Row]:
    """Every other answer has its first characters marked."""
    random, rows = np.random.default_rng(0), []

    def text(words: int) -> str:
        return " ".join(random.choice(WORDS, words))

    for _ in range(prompts):
        prompt, context = text(12), text(context_words)
        for answer in range(ANSWERS):
            response = " ".join(f"It {text(8)}." for _ in range(sentences))
            rows.append(Row(prompt, response, context, (Span(0, 9),) * (answer % 2)))
    return rows


def extraction(what: str, model: LanguageModel, rows: list[Row], batch: int) -> Line:
    tokens = model.encoder.encode(rows)
    padded = partial(plain.last_states, model.extractor.decoder, [row.ids for row in tokens], batch)
    ours = timed(partial(extract, model, tokens))
    task = f"Extracting {len(rows)} {what}, all layers"
    return Line(task, ours, f"padded batches of {batch}", timed(padded))


def fits(size: Size, fitter: Fitter) -> list[Line]:
    # Real states are correlated, which makes a solver work; white noise would flatter it.
    labels, device = np.arange(size.rows) % 2, fitter.processes.device
    hidden = torch.empty(size.rows, size.layers, size.width, dtype=torch.bfloat16)
    with device:
        mixing = torch.randn(512, size.width) / torch.arange(1, 513)[:, None] ** 0.5
        for layer in range(size.layers):
            shift = 0.1 * np.sin(np.pi * layer / size.layers) * torch.tensor(labels)[:, None]
            states = (torch.randn(size.rows, 512) + shift) @ mixing
            hidden[:, layer] = (states + torch.randn_like(states)).cpu()
    data, shape = ActivationDataModule(hidden, labels), " × ".join(map(str, hidden.shape))
    mix, clap = (timed(partial(fitter.fit, probe, data)) for probe in (LayerMix(), CLAP(epochs=1)))
    paper = PAPER_SECONDS if size == FULL else None
    return [
        Line(f"Scoring layers and fitting five, {shape}", mix, "the paper", paper),
        Line("An epoch of CLAP on the same", clap),
    ]


def spans(
    model: LanguageModel, network: Any, rows: list[Row], fitter: Fitter, cache: Path
) -> list[Line]:
    labels = np.array([bool(row.spans) for row in rows], np.int64)
    groups = [row.context for row in rows]
    reader = TextReader(Examples(labels, groups, rows=rows), model, cache)
    whole = ActivationDataModule(reader.read(model.sites), labels, groups, reader=reader)
    data = whole.subset(np.arange(len(rows) - 2 * ANSWERS))
    probe = fitter.fit(bundled_probe("layermix_spans"), data)
    detector = Detector(probe, model=network).calibrate(data)

    ids, row = [own.ids for own in reader.tokens], rows[0]
    padded = timed(partial(plain.last_states, model.extractor.decoder, ids, 8))
    *words, last = row.response.split(" ")

    def after_the_last_word() -> float:
        stream = detector.watch(row.prompt, context=row.context)
        for word in words:
            stream.feed(f"{word} ")
        return timed(lambda: (stream.feed(last), stream.finish()), rounds=1)

    marking, alone = (timed(partial(detector.assess, some)) for some in (rows, [row]))
    waited = min(after_the_last_word(), after_the_last_word())
    return [
        Line(f"Marking spans in {len(rows)} answers", marking, "padded batches of 8", padded),
        Line("A stream's verdict, after its last word", waited, "reading it all then", alone),
    ]


if __name__ == "__main__":
    options(__doc__)
    device = best_device()
    size, fitter = FULL if device.type == "cuda" else SMALL, Fitter(processes=Processes(device))
    with tempfile.TemporaryDirectory() as folder:
        lines = fits(size, fitter)
        model, network = random_model(size, device, Path(folder))
        grounded = random_rows(size.prompts // 10, size.context_words, sentences=6)
        lines += [
            extraction("short answers", model, random_rows(size.prompts, 0, sentences=1), 64),
            extraction("answers with a context", model, grounded, 8),
            *spans(model, network, grounded, fitter, Path(folder, "cache")),
        ]
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"\n{name}, {fastest_dtype(device)}, {size.layers} layers of width {size.width}")
    print(f"{'Task':58}{'Ours, s':>9}  {'Against':28}{'Its, s':>9}{'Ratio':>9}", *lines, sep="\n")

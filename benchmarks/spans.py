"""A span detector against a token classifier of ModernBERT-base's shape, on RAGTruth's rows.

The classifier has random weights, and reads the same tokens in the same dtype.
"""

import re
import statistics
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from benchmarks.extraction import first_sources
from benchmarks.harness import options, race
from layermix import DataSettings, Detector, Row
from layermix.sources.labelled import load_examples

BATCH_SIZES = (1, 2, 6)


def encoder_like(detector: Detector) -> Any:
    vocabulary = max(len(detector.model.encoder.tokenizer), 50368)
    config = transformers.ModernBertConfig(vocab_size=vocabulary, num_labels=2)
    model = transformers.AutoModelForTokenClassification.from_config(config)
    return model.to(detector.device, detector.model.dtype).eval()


@torch.inference_mode()
def classify(encoder: Any, ids: Sequence[np.ndarray], size: int) -> None:
    ordered = sorted((torch.from_numpy(row).long() for row in ids), key=len)
    for start in range(0, len(ordered), size):
        padded = pad_sequence(ordered[start : start + size], True, -1).to(encoder.device)
        encoder(padded.clamp_min(0), attention_mask=padded >= 0).logits.cpu()


def throughput(title: str, detector: Detector, encoder: Any, rows: list[Row], rounds: int) -> None:
    ids = [row.ids for row in detector.model.encoder.encode(rows)]
    contenders = {"layermix_spans, from text to spans": partial(detector.assess, rows)}
    for size in BATCH_SIZES:
        contenders[f"the encoder, batches of {size}"] = partial(classify, encoder, ids, size)
    race(f"{len(rows)} answers, {title}", contenders, rounds)


def streaming(detector: Detector, encoder: Any, rows: list[Row]) -> None:
    """The answer arrives a word at a time. The wait is from its last word to the verdict."""
    waits, totals, passes = [], [], []
    for row, tokens in zip(rows, detector.model.encoder.encode(rows), strict=True):
        *words, last = re.findall(r"\s*\S+", row.response)
        opened = time.perf_counter()
        stream = detector.watch(row.prompt, context=row.context)
        for word in words:
            stream.feed(word)
        written = time.perf_counter()
        stream.feed(last)
        stream.finish()
        finished = time.perf_counter()
        classify(encoder, [tokens.ids], 1)
        passes.append(time.perf_counter() - finished)
        waits.append(finished - written)
        totals.append(finished - opened)
    wait, total, whole = map(statistics.mean, (waits, totals, passes))
    print(f"\n{len(rows)} streams, the mean of each")
    print(f"  the verdict after the last word {wait:9.3f} s")
    print(f"  the encoder's pass              {whole:9.3f} s{whole / wait:8.2f}×")
    print(f"  the whole stream, context too   {total:9.3f} s")


if __name__ == "__main__":
    given = options(__doc__, detector="", sources=2, rounds=2)
    detector, examples = Detector.load(given.detector), load_examples(DataSettings(given.source))
    encoder, shared = encoder_like(detector), first_sources(examples, given.sources).rows
    # A different generator's answer to each context.
    apart = [row for n, row in enumerate(first_sources(examples, 6).rows) if n % 6 == n // 6 % 6]
    detector.assess(shared[:1])
    throughput("six to a context", detector, encoder, shared, given.rounds)
    throughput("each with its own context", detector, encoder, apart, given.rounds)
    streaming(detector, encoder, apart)

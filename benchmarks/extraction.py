"""Extraction of all layers against length-sorted padded batches without the output head.

With --ragtruth FOLDER, on the answers to the first few sources of each of its tasks instead.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from benchmarks import plain
from benchmarks.harness import options, race
from layermix import DataSettings, LLMSettings
from layermix.core.devices import best_device
from layermix.llm.model import LanguageModel
from layermix.llm.passes import read_states
from layermix.llm.tokens import Tokens
from layermix.sources.examples import Examples
from layermix.sources.labelled import load_examples


def extract(model: LanguageModel, tokens: Sequence[Tokens]) -> torch.Tensor:
    """(row, site, width) on the CPU."""
    states = torch.empty(len(tokens), len(model.sites), model.width)
    batches = model.extractor.plan(tokens, range(len(tokens)))
    for rows, found in read_states(model.extractor, tokens, batches, model.sites):
        states[rows] = torch.stack([found[site] for site in model.sites], dim=1).cpu().float()
    return states


def compare(
    title: str,
    model: LanguageModel,
    tokens: Sequence[Tokens],
    rounds: int,
    batch_sizes: Sequence[int] = (plain.BATCH,),
) -> None:
    ids, decoder = [row.ids for row in tokens], model.extractor.decoder
    plain.last_states(decoder, ids[:2])  # warm up
    contenders = {"layermix, both poolings": partial(extract, model, tokens)}
    for size in batch_sizes:
        contenders[f"padded batches of {size}"] = partial(plain.last_states, decoder, ids, size)
    found, expected, *_ = race(title, contenders, rounds).values()
    # transformers returns the last layer after the final norm, so it is left out.
    found, expected = found[:, : model.layers - 1], torch.from_numpy(expected[:, :-1])
    errors = (found - expected).norm(dim=2) / expected.norm(dim=2)
    print(f"  worst relative error {errors.max():.1e}")


def first_sources(examples: Examples, count: int) -> Examples:
    tasks, sources = np.array(examples.extras["task_type"]), np.array(examples.groups)
    chosen = [list(dict.fromkeys(sources[tasks == task]))[:count] for task in np.unique(tasks)]
    return examples.take(np.isin(sources, np.concatenate(chosen)))


if __name__ == "__main__":
    given = options(__doc__, dtype="float32", rounds=1, ragtruth="", sources=2)
    examples = load_examples(DataSettings(source=given.ragtruth or given.source))
    llm = LLMSettings(given.model, dtype=given.dtype, format="auto" if given.ragtruth else "plain")
    model = LanguageModel(llm, best_device(), examples.template)
    if given.ragtruth:
        tokens = model.encoder.encode(first_sources(examples, given.sources).rows)
        # Long rows differ much in length, so small batches waste least.
        title = f"{len(tokens)} rows of RAGTruth, {given.dtype}"
        compare(title, model, tokens, given.rounds, (plain.BATCH, 6, 1))
    else:
        tokens = model.encoder.encode(examples.rows)
        compare(f"{len(tokens)} rows, {given.dtype}", model, tokens, given.rounds)
        apart = [Tokens(np.r_[100 + n, r.ids[1:]], r.start) for n, r in enumerate(tokens[::8])]
        compare(f"{len(apart)} rows that share nothing", model, apart, 2 * given.rounds)

"""Extraction of all layers against length-sorted padded batches without the output head."""

from collections.abc import Sequence

import numpy as np
import torch

from benchmarks import plain
from benchmarks.harness import options, race
from layermix import DataSettings, LLMSettings
from layermix.core.devices import best_device
from layermix.llm.model import LanguageModel
from layermix.llm.tokens import Tokens
from layermix.sources.examples import load_examples


def compare(title: str, model: LanguageModel, tokens: Sequence[Tokens], rounds: int) -> None:
    def ours() -> torch.Tensor:
        states = torch.empty(len(tokens), len(model.sites), model.width)
        for rows, hidden in model.run(
            tokens, model.extractor.plan(tokens, range(len(tokens))), model.sites
        ):
            states[rows] = hidden.float()
        return states

    def padded() -> np.ndarray:
        return plain.last_states(model.extractor.decoder, [row.ids for row in tokens])

    found, expected = race(
        title, {"layermix, both poolings": ours, "padded batches of 32": padded}, rounds
    ).values()
    # transformers returns the last layer after the final norm, so it is left out.
    found, expected = found[:, : model.layers - 1], torch.from_numpy(expected[:, :-1])
    print(
        "  worst relative error "
        f"{((found - expected).norm(dim=2) / expected.norm(dim=2)).max():.1e}"
    )


if __name__ == "__main__":
    given = options(__doc__, dtype="float32", rounds=1)
    examples = load_examples(DataSettings(source=given.source))
    model = LanguageModel(
        LLMSettings(given.model, dtype=given.dtype, format="plain"),
        best_device(),
        examples.template,
    )
    tokens = model.encoder.encode(examples.prompts, examples.responses)
    plain.last_states(model.extractor.decoder, [row.ids for row in tokens[:64]])  # load and warm up
    compare(f"{len(tokens)} rows, {given.dtype}", model, tokens, given.rounds)
    apart = [
        Tokens(np.r_[100 + row, ids[1:]], start) for row, (ids, start) in enumerate(tokens[::8])
    ]
    compare(f"{len(apart)} rows that share nothing", model, apart, 2 * given.rounds)

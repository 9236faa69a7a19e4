"""A detector's own model answering, and being judged."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from layermix.core.errors import InputError
from layermix.core.options import coerce
from layermix.core.rows import Row
from layermix.detection.results import Answer, Update
from layermix.llm.generation import Generated, Generator, plan_prompts
from layermix.llm.settings import GenerationSettings
lazy from layermix.detection.detector import Detector


def answer(
    detector: Detector, rows: Sequence[Row], options: Mapping[str, Any], seed: int | None
) -> list[Answer]:
    """A probe of pooled outputs reads the states of that same generation."""
    settings, ids = _prepare(detector, rows, options)
    pooled = all(s.signal == "output" and s.pooling in ("last", "mean") for s in detector.sites)
    at_once = pooled and detector.unit == "response"
    generator = Generator(detector.model, settings, detector.sites if at_once else ())
    found: dict[int, Generated] = {}
    for number, batch in enumerate(plan_prompts(ids, settings.batch_size)):
        own = generator([ids[row] for row in batch], None if seed is None else seed + number)
        found.update(zip(batch, own, strict=True))
    texts, scores = [found[row].text for row in range(len(rows))], np.full(len(rows), np.nan)
    if not at_once:
        answered = [replace(row, response=text) for row, text in zip(rows, texts, strict=True)]
        scores = detector.assess(answered).scores
    elif states := {row: one.hidden for row, one in found.items() if one.hidden is not None}:
        scores[list(states)] = detector.assess_states(torch.stack(list(states.values()))).scores
    return list(map(Answer, texts, scores.tolist(), detector.flags(scores).tolist(), strict=True))


def stream(
    detector: Detector, rows: Sequence[Row], options: Mapping[str, Any], seed: int | None
) -> Iterator[Update]:
    if len(rows) != 1:
        raise InputError(f"A stream answers one prompt, not {len(rows)}.")
    settings, (ids,) = _prepare(detector, rows, options)
    watching = detector.watch(rows)

    def updates() -> Iterator[Update]:
        for piece in Generator(detector.model, settings).stream(ids, seed):
            yield Update(piece, watching.feed(piece))
        result = watching.finish()
        yield Update("", result.spans, result)

    return updates()


def _prepare(
    detector: Detector, rows: Sequence[Row], options: Mapping[str, Any]
) -> tuple[GenerationSettings, list[np.ndarray]]:
    """Raise what can be known before the model loads, and give each prompt's ids."""
    settings = coerce(GenerationSettings, options)
    if not all(row.fields for row in rows):
        raise InputError("A prompt to answer must not be empty.")
    detector.flags(np.zeros(0))  # raises if there is no threshold
    detector.require_fields([replace(row, response=".") for row in rows])
    return settings, detector.model.encoder.encode_prompts(rows, settings.max_new_tokens)

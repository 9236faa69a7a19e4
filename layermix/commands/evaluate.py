"""A saved detector on labelled rows."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from layermix.commands.job import (
    Data,
    Options,
    as_config,
    from_anywhere,
    require_splits,
    words,
)
from layermix.core.errors import InputError
from layermix.core.options import check_seed, coerce
from layermix.core.rows import number
from layermix.datamodules.folds import CrossValidation
from layermix.detection.target import Target
from layermix.llm.settings import ModelSettings
from layermix.reporting.settings import WandbSettings
from layermix.sources.examples import Examples
from layermix.sources.labelled import load_examples
from layermix.sources.settings import as_settings
lazy from layermix.commands.folder import RunFolder
lazy from layermix.commands.judging import Judged, Standing, length_marks, publish
lazy from layermix.commands.outcome import Outcome
lazy from layermix.commands.score import open_detector
lazy from layermix.detection.detector import Detector
lazy from layermix.fitting.controls import text_controls
lazy from layermix.fitting.statistics import Measured
lazy from layermix.reporting.slices import check_slices


def evaluate(
    data: Data = "facts",
    *,
    detector: Detector | str | Path,
    output: str | Path | None = None,
    slices: Sequence[str] = (),
    threshold: Target | Options | None = None,
    llm: ModelSettings | Options | str | None = None,
    wandb: WandbSettings | Options | None = None,
    device: str | None = None,
    seed: int = 0,
) -> Outcome:
    """Measure a saved detector on labelled rows, beside the controls.

    Args:
        data: A path, a DataFrame, a Dataset or `DataSettings`. With a split column, its test rows.
        detector: A folder or a hub id.
        output: The run folder. Default: under runs/.
        slices: Also give results by the values of these columns.
        device: Default: the fastest.
        seed: Seeds resampling, and the controls' folds.
    """
    settings, target = replace(as_settings(data), unit="response"), coerce(Target, threshold)
    model, logging = coerce(ModelSettings, llm), coerce(WandbSettings, wandb)
    examples = load_examples(settings)
    require_splits(examples, settings, "test")
    tested = np.ones(len(examples), bool) if examples.splits is None else examples.splits == "test"
    if len(set(examples.labels[tested])) < 2:
        raise InputError("The test rows must hold both factual and hallucinated responses.")
    check_seed(seed)
    logging.check()

    check_slices(examples.extras, words(slices))
    loaded, own = open_detector(detector, device, model, target), examples.take(tested)
    loaded.flags(np.zeros(0))  # raises if there is no threshold to measure
    if own.rows and not settings.context_column:
        own = replace(own, rows=list(loaded.as_trained(own.rows)))
    loaded.require_fields(own.rows)
    config = as_config(
        data=settings,
        detector=from_anywhere(detector),
        output=output,
        slices=words(slices),
        threshold=target,
        llm=model,
        wandb=logging,
        device=device,
        seed=seed,
    )
    with RunFolder.opened("evaluate", "evaluate", config, loaded.digest()) as run:
        with run.timed("scoring"):
            judged = _judged(loaded, own)
        controls = {
            key: values[tested] for key, values in _controls(examples, tested, seed).items()
        }
        judged = replace(judged, scores={"probe": judged.probabilities} | controls)
        measured = Measured(judged.scores, own.labels, number(own.groups), judged.folds, seed)
        seen = int(np.isin(own.fingerprints(), loaded.fingerprints).sum())
        remark = f"It was trained on {seen} of these rows or on their questions, which flatters it."
        about = {"rows_seen_in_training": seen}
        standing = Standing("The detector", measured, examples, about, remark if seen else "")
        return publish(run, loaded, judged, standing, words(slices))


def _judged(detector: Detector, examples: Examples) -> Judged:
    rows = examples.rows
    assessed = detector.assess(rows) if rows else detector.assess_hidden(examples.hidden)
    found = assessed.spans if rows and detector.locates else None
    judged = Judged.by_detector(examples, detector, assessed.scores, found)
    return replace(judged, columns=length_marks(assessed.windowed, assessed.cut))


def _controls(examples: Examples, tested: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    """Fitted on the source's other rows or, where all are tested, across folds of them."""
    labels = examples.labels
    if len(set(labels[~tested])) == 2:
        return text_controls(examples.rows, labels, ~tested[None], tested[None])
    with suppress(InputError):  # too few groups to fit a control on
        folds = CrossValidation().assign(labels, number(examples.groups), 5, seed)
        tests = folds == np.arange(5)[:, None]
        return text_controls(examples.rows, labels, ~tests, tests)
    return {}

"""A saved detector on labelled rows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from layermix.commands.job import Data, Options, as_config, words
from layermix.commands.outcome import Outcome
from layermix.core.errors import InputError
from layermix.core.options import coerce
from layermix.core.rows import number
from layermix.datamodules.folds import CrossValidation
from layermix.detection.target import Target
from layermix.llm.settings import ModelSettings
from layermix.reporting.settings import WandbSettings
from layermix.sources.examples import Examples, load_examples
from layermix.sources.settings import as_settings

if TYPE_CHECKING:
    from layermix.detection.detector import Detector


def evaluate(
    data: Data = "facts",
    *,
    detector: "Detector | str | Path",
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
    tested = np.ones(len(examples), bool) if examples.splits is None else examples.splits == "test"
    if len(set(examples.labels[tested])) < 2:
        raise InputError("The test rows must hold both factual and hallucinated responses.")
    logging.check()

    from layermix.commands.folder import RunFolder
    from layermix.commands.judging import Judged, publish
    from layermix.commands.score import open_detector
    from layermix.fitting.statistics import Measured
    from layermix.reporting.slices import check_slices

    columns, loaded = (
        check_slices(examples.extras, words(slices)),
        open_detector(detector, device, model, target),
    )
    loaded.flags(np.zeros(0))  # raises if there is no threshold to measure
    own = examples.take(tested)
    if own.rows:
        loaded.require_fields(own.rows)
    is_folder = isinstance(detector, str | Path) and Path(detector).expanduser().is_dir()
    named = Path(detector).expanduser().resolve() if is_folder else detector  # type: ignore[arg-type]
    config = as_config(
        data=settings,
        detector=named,
        output=output,
        slices=words(slices),
        threshold=target,
        llm=model,
        wandb=logging,
        device=device,
        seed=seed,
    )
    with RunFolder.opened("evaluate", "evaluate", config, loaded.digest()) as run:
        probabilities, found = np.full(len(examples), np.nan), None
        with run.timed("scoring"):
            assessed = loaded.assess(own.rows) if own.rows else loaded.assess_hidden(own.hidden)
        probabilities[tested] = assessed.scores
        if loaded.locates:
            spans = iter(assessed.spans)
            found = [next(spans) if is_tested else [] for is_tested in tested]
        judged = Judged.by_detector(examples, loaded, probabilities, found)
        scores = {"probe": probabilities} | _controls(examples, tested, seed)
        measured = Measured(scores, examples.labels, number(examples.groups), judged.folds, seed)
        seen = int(np.isin(own.fingerprints(), loaded.fingerprints).sum())
        remark = (
            f" It was trained on the questions or contexts of {seen} of these rows, which flatters it."
            if seen
            else ""
        )
        long = {"windowed": assessed.windowed, "truncated": assessed.cut}
        marks = {}
        for key, flags in long.items() if any(flags.any() for flags in long.values()) else ():
            marks[key] = np.zeros(len(examples), bool)
            marks[key][tested] = flags
        about = {"layers": loaded.layers, "rows_seen_in_training": seen}
        return publish(
            run,
            loaded,
            judged,
            scores,
            measured,
            "The detector",
            columns,
            about=about,
            predictions=marks,
            remark=remark,
        )


def _controls(examples: Examples, tested: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    """Fitted on the source's other rows or, where all are tested, across folds of them."""
    from layermix.fitting.controls import text_controls

    labels = examples.labels
    if len(set(labels[~tested])) == 2:
        return text_controls(examples.rows, labels, ~tested[None], tested[None])
    with suppress(InputError):  # too few groups to fit a control on
        folds = CrossValidation().assign(labels, number(examples.groups), 5, seed)
        tests = folds == np.arange(5)[:, None]
        return text_controls(examples.rows, labels, ~tests, tests)
    return {}

"""A detector for a new domain, from an old one's recipe."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Unpack

from layermix.commands.job import Data, Job, JobOptions, Options, from_anywhere, words
from layermix.core.options import coerce
from layermix.detection.target import Target
from layermix.llm.settings import LLMSettings, ModelSettings
from layermix.sources.settings import as_settings
lazy from layermix.commands.detectors import make_detector
lazy from layermix.commands.outcome import Outcome
lazy from layermix.detection.detector import Detector
lazy from layermix.probes.configured import instantiate


def adapt(
    data: Data = "facts",
    *,
    detector: str | Path,
    threshold: Target | Options | None = None,
    slices: Sequence[str] = (),
    **options: Unpack[JobOptions],
) -> Outcome | None:
    """Refit a detector on labelled rows of a new domain, and compare it with the old one.

    Args:
        data: A path, a DataFrame, a Dataset or `DataSettings`.
        detector: A folder or a hub id. Its model, text format and target are this run's defaults.
        threshold: What the threshold keeps to.
        slices: Also give results by the values of these columns.
    """
    job, settings, target = Job.of(options), as_settings(data), coerce(Target, threshold)
    settings.check()

    trust = ModelSettings(trust_remote_code=job.llm.trust_remote_code)
    before = Detector.load(detector, "cpu", trust)
    if before.description["origin"]:
        job = replace(job, llm=_as_in_training(before, job.llm, _stated(options.get("llm"))))
    settings = replace(settings, unit="sentence" if before.unit == "sentence" else "response")
    target = target or before.target
    config = job.config(
        settings, detector=from_anywhere(detector), threshold=target, slices=words(slices)
    )
    datasets, template = job.datasets(settings), instantiate(before.description["probe"])
    return make_detector("adapt", job, config, datasets, template, "Adapted", target, before)


def _stated(llm: LLMSettings | Options | str | None) -> set[str]:
    """The options that the user gave. Of a settings object, those that are not its defaults."""
    if isinstance(llm, Mapping):
        return set(llm)
    if isinstance(llm, LLMSettings):
        return {key for key, value in asdict(llm).items() if value != getattr(LLMSettings, key)}
    return {"name"} if llm else set()


def _as_in_training(before: Detector, llm: LLMSettings, stated: set[str]) -> LLMSettings:
    """The detector's model and text format, wherever no other was `stated`."""
    origin = before.origin
    own = {key: getattr(origin, key) for key in ("dtype", "format", "template", "max_length")}
    own["name"] = origin.model
    if (signal := before.sites[0].signal) in ("heads", "mlp"):
        own["signal"] = signal
    if "name" not in stated or llm.name == origin.model:
        own["revision"] = origin.revision
    return replace(llm, **{key: value for key, value in own.items() if key not in stated})

"""A detector for a new domain, from an old one's recipe."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Unpack

from layermix.commands.job import Data, Job, JobOptions, Options, words
from layermix.commands.outcome import Outcome
from layermix.core.options import coerce
from layermix.detection.target import Target
from layermix.llm.settings import LLMSettings, ModelSettings
from layermix.sources.settings import as_settings


def adapt(
    data: Data = "facts",
    *,
    detector: str | Path,
    threshold: Target | Options | None = None,
    slices: Sequence[str] = (),
    **options: Unpack[JobOptions],
) -> Outcome | None:
    """Refit a detector on labelled rows of a new domain, and report held-out AUROC before and after.

    Args:
        data: A path, a DataFrame, a Dataset or `DataSettings`.
        detector: A folder or a hub id. Its model, text format and target are this run's defaults.
        threshold: What the threshold keeps to.
        slices: Also give results by the values of these columns.
    """
    job, settings, target = Job.of(options), as_settings(data), coerce(Target, threshold)
    settings.check()

    from layermix.commands.detectors import make_detector
    from layermix.detection.detector import Detector
    from layermix.probes.configured import instantiate

    before = Detector.load(
        detector, "cpu", ModelSettings(trust_remote_code=job.llm.trust_remote_code)
    )
    if origin := before.description["origin"]:
        given, defaults = options.get("llm"), asdict(LLMSettings())
        changed = {key for key, value in asdict(job.llm).items() if value != defaults[key]}
        asked = (
            set(given)
            if isinstance(given, dict)
            else {"name"}
            if isinstance(given, str)
            else changed
        )
        own = {key: origin[key] for key in ("dtype", "format", "template", "max_length")}
        own["name"] = origin["model"]
        if (signal := before.sites[0].signal) in ("heads", "mlp"):
            own["signal"] = signal
        if "name" not in asked or job.llm.name == origin["model"]:
            own["revision"] = origin["revision"]
        job = replace(job, llm=replace(job.llm, **{k: v for k, v in own.items() if k not in asked}))
    settings = replace(settings, unit=before.unit)  # type: ignore[arg-type]
    folder, target = Path(detector).expanduser(), target or before.target
    named = str(folder.resolve() if folder.is_dir() else detector)
    config = job.config(settings, detector=named, threshold=target, slices=words(slices))
    template = instantiate(before.description["probe"])
    return make_detector(
        "adapt", job, config, job.datasets(settings), template, "Adapted", target, before
    )

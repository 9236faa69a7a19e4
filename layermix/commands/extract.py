"""Filling the activation cache."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from layermix.commands.job import Data, Job, JobOptions, Options, labelled
from layermix.core.errors import InputError
from layermix.core.options import coerce
from layermix.datamodules.folds import CrossValidation
from layermix.detection.target import Target
from layermix.llm.settings import LLMSettings
from layermix.sources.settings import as_settings

if TYPE_CHECKING:
    from layermix.datamodules import ActivationDataModule
    from layermix.probes import Probe


def extract(
    data: Data = "facts",
    *,
    probe: "Probe | str | Options" = "layermix",
    name: str | None = None,
    threshold: Target | Options | None = None,
    slices: Sequence[str] = (),
    **options: Unpack[JobOptions],
) -> None:
    """Fill the activation cache and stop. It takes the options of `train`, so that one config serves.

    Args:
        data: A path, a DataFrame, a Dataset or `DataSettings`.
        probe: What it reads is extracted too.
    """
    job = Job.of(options)
    datasets = job.datasets(as_settings(data))
    if any(examples.hidden is not None for examples in datasets):
        raise InputError("The source holds activations already. Train on it directly.")

    from layermix.commands.methods import make_probe
    from layermix.commands.run import Prepared

    template = make_probe(probe)
    prepared = Prepared.of(job, datasets, [template.pooling])
    prepared.data(template.extra_sites(prepared.parts[0].supply()))


def load_data(
    data: Data | None = None,
    llm: LLMSettings | Options | str | None = None,
    *,
    cv: CrossValidation | Options | None = None,
    seed: int = 0,
    cache_dir: str | Path | None = None,
    device: str | None = None,
) -> "ActivationDataModule":
    """A data module over a source's activations, extracting those that are not yet cached."""
    examples = labelled(as_settings("facts" if data is None else data))
    model, folds = coerce(LLMSettings, llm), coerce(CrossValidation, cv)

    from layermix.core.devices import best_device
    from layermix.core.processes import Processes
    from layermix.fitting.preparation import Preparation

    return Preparation(examples, model, cache_dir, Processes(best_device(device))).data(folds, seed)

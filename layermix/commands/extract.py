"""Filling the activation cache."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Unpack

import numpy as np

from layermix.commands.job import Data, Job, JobOptions, Options, labelled
from layermix.core.errors import InputError
from layermix.core.options import coerce
from layermix.core.sentences import sentence_rows
from layermix.datamodules.folds import CrossValidation
from layermix.detection.target import Target
from layermix.llm.settings import LLMSettings
from layermix.sources.examples import Examples
from layermix.sources.settings import DataSettings, as_settings
from layermix.sources.unlabelled import Unlabelled, is_long
lazy from layermix.commands.methods import make_probe
lazy from layermix.commands.run import Prepared
lazy from layermix.core.devices import best_device
lazy from layermix.core.processes import Processes
lazy from layermix.datamodules import ActivationDataModule
lazy from layermix.fitting.preparation import Preparation
lazy from layermix.probes import Probe

log = logging.getLogger(__name__)


def extract(
    data: Data = "facts",
    *,
    probe: Probe | str | Options = "layermix",
    name: str | None = None,
    threshold: Target | Options | None = None,
    slices: Sequence[str] = (),
    seeds: Sequence[int] = (),
    **options: Unpack[JobOptions],
) -> None:
    """Fill the activation cache and stop. It takes the options of `train`, so one config serves.

    Args:
        data: A path, a DataFrame, a Dataset or `DataSettings`.
        probe: What it reads is extracted too.
    """
    job, source = Job.of(options), as_settings(data)
    pieces: Iterator[Examples] = iter(())
    if not source.limit and is_long(source):
        pieces = _in_pieces(source)
        if (first := next(pieces, None)) is None:
            raise InputError(
                f"{source.name}: every response is empty. Check --data.response_column."
            )
        datasets = [first, *(labelled(as_settings(other)) for other in job.others)]
    else:
        datasets = job.datasets(source)
    if any(examples.hidden is not None for examples in datasets):
        raise InputError("The source holds activations already. Train on it directly.")

    template = make_probe(probe)
    prepared = Prepared.of(job, datasets, [template.pooling])
    own, *others = prepared.parts
    own.extract(template.extra_sites(own.supply()), pieces)
    for other in others:
        other.extract()


def _in_pieces(settings: DataSettings) -> Iterator[Examples]:
    """The rows of a long file, of which few are held at once. Their labels and groups are blank."""
    source, done = Unlabelled(settings), 0
    log.info("%s is long, so it is read in pieces. `train` will check its labels.", settings.name)
    for _, read in source.pieces():
        log.info("Rows %d to %d of %d", done + 1, done + len(read), source.count)
        done += len(read)
        rows = [row for row in read if row.answer]
        if settings.unit == "sentence":
            rows = [sentence for row in rows for sentence in sentence_rows(row)]
        if rows:
            blank = np.zeros(len(rows), np.int64), [""] * len(rows)
            yield Examples(*blank, rows=rows, template=source.template)


def load_data(
    data: Data | None = None,
    llm: LLMSettings | Options | str | None = None,
    *,
    probe: Probe | str | Options | None = None,
    cv: CrossValidation | Options | None = None,
    seed: int = 0,
    cache_dir: str | Path | None = None,
    device: str | None = None,
) -> ActivationDataModule:
    """A data module over a source's activations, extracting those that are not yet cached.

    What `probe` alone reads, such as each token's states, is extracted in the same pass.
    """
    examples = labelled(as_settings("facts" if data is None else data))
    model, folds = coerce(LLMSettings, llm), coerce(CrossValidation, cv)

    prepared = Preparation(examples, model, cache_dir, Processes(best_device(device)))
    extra_sites = [] if probe is None else make_probe(probe).extra_sites(prepared.supply())
    return prepared.data(folds, seed, extra_sites=extra_sites)

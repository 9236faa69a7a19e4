"""From examples to a data module: tokenise the rows, and extract what is not cached."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash
from torch import Tensor

from layermix.core.errors import InputError
from layermix.core.files import cache_root, digest
from layermix.core.processes import Processes
from layermix.core.sites import Origin, Site
from layermix.datamodules import ActivationDataModule
from layermix.datamodules.activations import Activations
from layermix.datamodules.folds import CrossValidation
from layermix.datamodules.module import Supply, make_columns
from layermix.datamodules.units import Units
from layermix.llm.caching import Extraction
from layermix.llm.extractor import can_attend
from layermix.llm.head import unembedding
from layermix.llm.model import LanguageModel
from layermix.llm.passes import report_long, tokenise, units_of
from layermix.llm.settings import LLMSettings
from layermix.numerics.kernels import raw_bytes
from layermix.sources.examples import Examples

log = logging.getLogger(__name__)


class TextReader:
    """Rows of text bound to a model. It is the `Reader` of their data module."""

    def __init__(self, examples: Examples, model: LanguageModel, root: Path) -> None:
        self.examples, self.rows, self.model, self.root = examples, examples.rows, model, root
        self.depth, self.attends = model.layers, can_attend(model.config)
        self.has_context = any(row.context for row in self.rows)
        self.tokens = tokenise(model.encoder, self.rows)
        self.windowed = np.array([bool(row.windows) for row in self.tokens])
        self.cut = np.array([row.cut for row in self.tokens])
        report_long(int(self.windowed.sum()), int(self.cut.sum()), model.encoder.max_length)
        self._extraction = Extraction(model, self.tokens, root)
        self._fields = tuple(sorted(set.intersection(*(row.fields for row in self.rows))))
        self._filled: set[Site] = set()
        self._opened: dict[tuple[Site, ...], Activations] = {}
        self._unembedding: Tensor | None = None

    @property
    def origin(self) -> Origin:
        return replace(self.model.origin, fields=self._fields)

    @cached_property
    def units(self) -> Units:
        return units_of(self.rows, self.tokens)

    def extract(
        self, sites: Sequence[Site], processes: Processes, more: Iterable[Examples] = ()
    ) -> None:
        """The slow part: whatever the cache lacks, in one pass.

        The rows of `more` are cached too, a piece at a time, before the weights are freed.
        """
        if not self._filled.issuperset(sites):
            self._extraction.fill(sites, processes)
            self._filled.update(sites)
            for piece in more:
                TextReader(piece, self.model, self.root)._extraction.fill(sites, processes)
            self.model.unload()

    def read(self, sites: Sequence[Site]) -> Activations:
        if (key := tuple(sites)) not in self._opened:
            self.extract(sites, Processes(self.model.device))
            self._opened[key] = self._extraction.open(sites)
            self._opened[key].origin = self.origin
        return self._opened[key]

    def unembedding(self) -> Tensor:
        if self._unembedding is None:
            self._unembedding = unembedding(self.model.extractor)
            self.model.unload()
        return self._unembedding


class Preparation:
    """Examples bound to a model. Making one is quick and raises what can be known early."""

    def __init__(
        self,
        examples: Examples,
        llm: LLMSettings,
        cache_dir: str | Path | None,
        processes: Processes,
        layout: int = 2,
    ) -> None:
        self.examples, self.processes, self.reader = examples, processes, None
        if examples.hidden is not None:
            self.imported = Activations.from_array(examples.hidden)
            self.sites = self.imported.sites
            return
        if llm.device_map and processes.count > 1:
            raise InputError(
                "--llm.device_map spreads one model over the GPUs, and --trainer.devices puts a "
                "copy on each. Run `layermix extract` with the first, then train with the second."
            )
        model = LanguageModel(llm, processes.device, examples.template, cache_dir, layout)
        self.reader, self.sites = TextReader(examples, model, cache_root(cache_dir)), model.sites

    @property
    def origin(self) -> Origin | None:
        return self.reader.origin if self.reader else None

    def supply(self, has_others: bool = False) -> Supply:
        columns = make_columns(self.examples.labels, self.examples.groups, self.examples.extras)
        return Supply(self.sites, columns, self.reader, has_others)

    def digest(self) -> str:
        """Changes with anything in the data or the model that could change a result."""
        examples, content = self.examples, xxhash.xxh3_128()
        if self.reader:
            content.update(b"".join(row.key() for row in self.reader.tokens))
        else:
            for chunk in self.imported.chunks(self.sites):
                content.update(raw_bytes(chunk))
        marks = [
            (row.spans, digest(row.context.encode()))
            for row in examples.rows
            if row.context or row.spans
        ]
        about = examples.labels.tolist(), examples.groups, examples.extras, examples.splits
        return digest((about, marks, self.origin, content.hexdigest()))

    def extract(self, extra_sites: Sequence[Site] = (), more: Iterable[Examples] = ()) -> None:
        """Cache what is lacking, and `extra_sites` in the same pass, for `more` rows as well."""
        if self.reader:
            self.reader.extract([*self.sites, *extra_sites], self.processes, more)

    def data(
        self,
        cv: CrossValidation | None = None,
        seed: int = 0,
        others: Sequence[ActivationDataModule] = (),
        extra_sites: Sequence[Site] = (),
    ) -> ActivationDataModule:
        """The data module, after whatever extraction it needs."""
        examples, reader = self.examples, self.reader
        self.extract(extra_sites)
        splits = np.array(() if examples.splits is None else examples.splits, dtype=str)
        data = ActivationDataModule(
            reader.read(self.sites) if reader else self.imported,
            examples.labels,
            examples.groups,
            examples.extras,
            cv,
            seed,
            reader,
            others,
            splits == "validation" if "validation" in splits else None,
        )
        return data.subset(splits != "test") if "test" in splits else data

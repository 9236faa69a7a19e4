"""From settings to a data module: read the rows, tokenise them, and extract what is not cached."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path

import xxhash
from torch import Tensor

from layermix.core.errors import InputError
from layermix.core.processes import Processes
from layermix.datamodules import ActivationDataModule
from layermix.datamodules.activations import Activations
from layermix.datamodules.cache import ActivationCache, cache_root
from layermix.datamodules.folds import CrossValidation
from layermix.datamodules.module import Supply, make_columns
from layermix.fitting.devices import best_device
from layermix.llm.caching import extract_cached
from layermix.llm.head import unembedding
from layermix.llm.model import LanguageModel
from layermix.llm.settings import LLMSettings
from layermix.numerics.kernels import raw_bytes
from layermix.sources.examples import DataSettings, Examples, load_examples


class Preparation:
    """Examples bound to a model. Making one is quick and raises what can be known early."""

    def __init__(
        self,
        examples: Examples,
        llm: LLMSettings,
        cache_dir: str | Path | None,
        processes: Processes,
    ) -> None:
        self.examples, self.processes, self.root = examples, processes, cache_root(cache_dir)
        self.model = None
        if examples.hidden is not None:
            self.imported = Activations.from_array(examples.hidden)
            self.sites, self.origin = self.imported.sites, self.imported.origin
            return
        if llm.device_map and processes.count > 1:
            raise InputError(
                "--llm.device_map spreads one model over the GPUs, and --trainer.devices puts a "
                "copy on each. Run `layermix extract` with the first, then train with the second."
            )
        self.model = LanguageModel(llm, processes.device, examples.template, cache_dir)
        self.tokens = self.model.encoder.encode(examples.rows)
        self.sites, self.origin = self.model.sites, self.model.origin

    def supply(self, has_others: bool) -> Supply:
        columns = make_columns(self.examples.labels, self.examples.groups, self.examples.extras)
        return Supply(columns, self.model is not None, has_others)

    def digest(self) -> str:
        """Changes with anything in the data or the model that could change a result."""
        examples = self.examples
        content = examples.labels.tolist(), examples.groups, examples.extras
        digest = xxhash.xxh3_128(ascii((content, self.origin and asdict(self.origin))).encode())
        if self.model:
            digest.update(b"".join(row.key() for row in self.tokens))
        else:
            for chunk in self.imported.chunks(self.sites):
                digest.update(raw_bytes(chunk))
        return digest.hexdigest()

    def data(
        self,
        cv: CrossValidation | None = None,
        seed: int = 0,
        others: Sequence[ActivationDataModule] = (),
    ) -> ActivationDataModule:
        """The slow part: extract whatever the cache lacks."""
        examples = self.examples
        if self.model:
            stored = ActivationCache(self.root, self.model.origin)
            activations = extract_cached(self.model, self.tokens, stored, self.processes)
            self.model.unload()
        else:
            activations = self.imported
        head = cache(self._unembedding) if self.model else None
        return ActivationDataModule(
            activations, examples.labels, examples.groups, examples.extras, cv, seed, head, others
        )

    def _unembedding(self) -> Tensor:
        assert self.model
        matrix = unembedding(self.model.extractor)
        self.model.unload()
        return matrix


def load_data(
    data: DataSettings | None = None,
    llm: LLMSettings | None = None,
    *,
    cv: CrossValidation | None = None,
    seed: int = 0,
    cache_dir: str | Path | None = None,
    device: str | None = None,
) -> ActivationDataModule:
    """A data module over a source's activations, extracting those that are not yet cached."""
    examples, processes = load_examples(data or DataSettings()), Processes(best_device(device))
    return Preparation(examples, llm or LLMSettings(), cache_dir, processes).data(cv, seed)

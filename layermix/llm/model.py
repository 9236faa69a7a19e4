"""A causal language model whose weights load only when a forward pass is needed."""

import gc
import logging
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import torch
import xxhash

from layermix.core.devices import fastest_dtype
from layermix.core.errors import InputError
from layermix.core.files import Journal, cache_root
from layermix.core.sites import Origin, Site
from layermix.llm import canary
from layermix.llm.architecture import twin
from layermix.llm.extractor import Extractor
from layermix.llm.loading import Loader, loading
from layermix.llm.settings import DType, LLMSettings, ModelSettings
from layermix.llm.tokens import make_encoder
from layermix.llm.weights import ModelFiles

log = logging.getLogger(__name__)


class LanguageModel:
    """The config, tokenizer and identity of a model, and an extractor on demand.

    Args:
        settings: Which model, and how text reaches it.
        device: Where it runs, unless `settings.device_map` spreads it.
        plain_template: The data's own prompt template, for the plain format.
        cache_dir: Where canaries and the digests of large local files are remembered.
        layout: The rules by which a row becomes tokens.
        loaded: A model in memory, whose weights serve in place of the files'.
    """

    def __init__(
        self,
        settings: LLMSettings,
        device: torch.device,
        plain_template: str = "{prompt}",
        cache_dir: str | Path | None = None,
        layout: int = 2,
        loaded: Any = None,
    ) -> None:
        self.settings, self.device, self.layout = settings, device, layout
        self._root, self._loaded = cache_root(cache_dir), loaded
        self._lock = threading.RLock()
        self._extractor: Extractor | None = None
        self._canary: Sequence[float] | None = None
        self.has_head = loaded is None or loaded.get_output_embeddings() is not None
        """Of a model in files, it is known once the weights are loaded."""

        self._loader = loader = Loader(settings, device)
        self.name = loader.name
        self.config = loader.config if loaded is None else loaded.config
        text_config, tokenizer = self.config.get_text_config(), loader.tokenizer(layout)
        self.encoder = make_encoder(settings, tokenizer, text_config, plain_template, layout)
        self._canary_ids = canary.encode(self.encoder.tokenizer)
        self.layers: int = text_config.num_hidden_layers
        self.width: int = text_config.hidden_size
        if outside := [n for n in settings.layers if not -self.layers <= n < self.layers]:
            raise InputError(
                f"--llm.layers names layer {outside[0]}, but {self.name} has layers 0 to "
                f"{self.layers - 1}. Choose among those, or count from the end with -1."
            )
        asked = fastest_dtype(device) if settings.dtype == "auto" else settings.dtype
        self.dtype: torch.dtype = loader.dtype(asked) if loaded is None else loaded.dtype

    @classmethod
    def of(
        cls, origin: Origin, settings: ModelSettings, device: torch.device, loaded: Any = None
    ) -> Self:
        """The model that `origin` describes, checked to be the same."""
        if loaded is not None and not (
            isinstance(loaded, torch.nn.Module) and hasattr(loaded, "config")
        ):
            raise InputError(
                f"`model` must be a loaded transformers model, not {type(loaded).__name__}. To "
                "name a folder or a hub id, pass `llm=ModelSettings(name)`."
            )
        if unwrap := getattr(loaded, "get_base_model", None):  # PEFT's adapters lie within
            loaded = unwrap()
        folder = getattr(loaded, "name_or_path", "")
        has_tokenizer = folder and Path(folder, "tokenizer_config.json").is_file()
        name = settings.name or (folder if has_tokenizer else origin.model)
        llm = LLMSettings(
            name=name,
            revision=origin.revision if name == origin.model else None,
            dtype=settings.dtype or cast(DType, origin.dtype),
            format=origin.format,
            template=origin.template,
            max_length=origin.max_length,
            device_map=settings.device_map,
            trust_remote_code=settings.trust_remote_code,
        )
        model = cls(llm, device, layout=origin.layout, loaded=loaded)
        model.require_same(origin)
        if model._canary is None:  # the files are the same, so no pass need confirm it
            model._canary = origin.canary
        return model

    @property
    def sites(self) -> list[Site]:
        """The layers of the settings under each of their poolings."""
        layers = sorted({n % self.layers for n in self.settings.layers} or range(self.layers))
        poolings, signal = sorted(self.settings.poolings), self.settings.signal
        return [Site(n, pooling, signal) for pooling in poolings for n in layers]

    @property
    def origin(self) -> Origin:
        """It has a canary once these weights have been loaded, now or in an earlier run."""
        return Origin(
            model=self.name,
            revision=self._loader.files.commit,
            weights=self._weights,
            tokenizer=self._tokenizer,
            dtype=str(self.dtype).removeprefix("torch."),
            format=self.encoder.format,
            template=self.encoder.template,
            max_length=self.encoder.max_length,
            layout=self.layout,
            canary=tuple(self._known_canary()),
        )

    @property
    def extractor(self) -> Extractor:
        """Loads the weights on first use, once however many threads ask."""
        with self._lock:
            if self._extractor is None:
                if self._loaded is None:
                    network, self.has_head = self._loader.network(self.dtype)
                else:
                    network = twin(self._loaded).eval()
                settings = self.settings
                extractor = Extractor(
                    network, packing=settings.packing, batch_tokens=settings.batch_tokens
                )
                if self._canary is None:
                    self._canary = self._known_canary() or self._new_canary(extractor)
                self._extractor = extractor
            return self._extractor

    def unload(self) -> None:
        """Free the weights, if they were loaded."""
        with self._lock:
            if self._extractor is not None:
                self._extractor = None
                gc.collect()
                torch.cuda.empty_cache()

    def require_same(self, origin: Origin) -> None:
        """Raise unless this is the model of `origin`: the same files, or the same computation."""
        subject = self.name if self._loaded is None else "The model that was passed"
        fix = f"Name an unchanged copy of {origin.model} with --llm.name, or train again."
        if self._tokenizer != origin.tokenizer:
            raise InputError(
                f"{self.name} does not have the tokenizer that this detector was trained on. {fix}"
            )
        if self._loaded is None and self._weights == origin.weights:
            return
        refusal = f"{subject} does not have the weights that this detector was trained on"
        if not (theirs := origin.canary or self._canary_from_files(origin)):
            raise InputError(f"{refusal}, as far as can be told without their files. {fix}")
        change = canary.compare(self._computed_canary(), theirs)
        if change.is_within(canary.rounding(self.origin.dtype, origin.dtype)):
            return
        is_quantised = getattr(self.config, "quantization_config", None)
        if not (is_quantised and change.is_within(canary.QUANTISATION)):
            raise InputError(f"{refusal}: {change}. {fix}")
        log.warning(
            "%s is quantised: %s from those that the detector was trained on, so scores move too. "
            "Check it on labelled rows with `layermix evaluate`.",
            subject,
            change,
        )

    def count_parameters(self) -> int:
        """From the config alone."""
        return self._loader.count_parameters()

    @cached_property
    def _tokenizer(self) -> str:
        return self.encoder.digest()

    @cached_property
    def _weights(self) -> str:
        if self._loaded is not None:  # it has no files to be named by
            return xxhash.xxh3_128_hexdigest(repr(self._computed_canary()).encode())
        with loading(self.name):
            return self._loader.files.digest(self._root / "digests")

    def _known_canary(self) -> Sequence[float]:
        if self._canary or self._loaded is not None:
            return self._canary or ()
        return self._canaries.get(self._canary_key) or ()

    def _computed_canary(self) -> Sequence[float]:
        if known := self._known_canary():
            return known
        extractor = self.extractor
        return self._canary or self._new_canary(extractor)

    def _new_canary(self, extractor: Extractor) -> Sequence[float]:
        values = canary.compute(extractor, self._canary_ids)
        if self._loaded is None:
            with suppress(OSError):  # a read-only cache is only slower
                self._canaries.put(self._canary_key, values)
        return values

    def _canary_from_files(self, origin: Origin) -> Sequence[float]:
        """The canary of an origin that was stored without one, if its weights can be had."""
        dtype = cast(DType, origin.dtype)
        for name in dict.fromkeys([self.name, origin.model]):
            revision = origin.revision if name == origin.model else None
            settings = replace(
                self.settings, name=name, revision=revision, dtype=dtype, device_map=None
            )
            with suppress(InputError):
                # On the CPU, since the device may have room for one copy only.
                own = LanguageModel(settings, torch.device("cpu"), cache_dir=self._root)
                if own._weights == origin.weights:
                    own._canary_ids = self._canary_ids
                    return own._computed_canary()
        return ()

    @property
    def _canaries(self) -> Journal:
        return Journal(self._root / "canaries")

    @property
    def _canary_key(self) -> object:
        return self._weights, self.dtype, self._canary_ids


def require_reachable(name: str) -> None:
    """Raise now if a model that will be needed later cannot be found."""
    with loading(name):
        ModelFiles(str(Path(name).expanduser()), None)

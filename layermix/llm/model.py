"""A causal language model whose weights load only when a forward pass is needed."""

import gc
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor
from tqdm.auto import tqdm

from layermix.core.errors import InputError
from layermix.core.sites import Origin, Site
from layermix.datamodules.cache import cache_root
from layermix.llm.extractor import Extractor
from layermix.llm.memory import unless_out_of_memory
from layermix.llm.packing import Pack, halve, rows_of, size_of
from layermix.llm.settings import LLMSettings
from layermix.llm.tokens import Tokens, make_encoder
from layermix.llm.weights import (
    ModelFiles,
    explain_failure,
    holds_weights,
)

T = TypeVar("T")

log = logging.getLogger(__name__)


class LanguageModel:
    """The config, tokenizer and identity of a model, and an extractor on demand.

    Args:
        settings: Which model, and how text reaches it.
        device: Where it runs, unless `settings.device_map` spreads it.
        plain_template: The data's own prompt template, for the plain format.
        cache_dir: Where digests of large local files are remembered.
    """

    def __init__(
        self,
        settings: LLMSettings,
        device: torch.device,
        plain_template: str = "{prompt}",
        cache_dir: str | Path | None = None,
    ) -> None:
        self.settings, self.device = settings, device
        self._room = float("inf")  # the most tokens that may fit in memory
        folder = Path(settings.name).expanduser()
        self.name = str(folder.resolve()) if folder.is_dir() else settings.name
        with _loading(self.name):
            self.files = ModelFiles(self.name, settings.revision)
            self._source = self.files.options | {"trust_remote_code": settings.trust_remote_code}
            self.config = config = transformers.AutoConfig.from_pretrained(
                self.name, **self._source
            )
            _require_causal(self.name, config)
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, **self._source)
            text_config = config.get_text_config()
            self.encoder = make_encoder(settings, tokenizer, text_config, plain_template)
            weights = self.files.digest(cache_root(cache_dir) / "digests")

        self.layers: int = text_config.num_hidden_layers
        self.width: int = text_config.hidden_size
        dtype = fastest_dtype(device) if settings.dtype == "auto" else settings.dtype
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.origin = Origin(
            model=self.name,
            revision=self.files.commit,
            weights=weights,
            tokenizer=self.encoder.digest(),
            dtype=dtype,
            format=self.encoder.format,
            template=self.encoder.template,
            max_length=self.encoder.max_length,
        )

    @property
    def sites(self) -> list[Site]:
        """Every layer under each pooling of the settings."""
        poolings = sorted(self.settings.poolings)
        return [Site(layer, pooling) for pooling in poolings for layer in range(self.layers)]

    @cached_property
    def extractor(self) -> Extractor:
        settings = self.settings
        with _loading(self.name):
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                self.name,
                dtype=self.dtype,
                device_map=settings.device_map or {"": self.device},
                output_loading_info=True,
                **self._source,
            )
        model, report = loaded
        # transformers fills a missing weight with noise and carries on.
        prefix = f"{model.base_model_prefix}."
        if missing := sorted(key for key in report["missing_keys"] if key.startswith(prefix)):
            raise InputError(f"{self.name} lacks the weight {missing[0]}. Save or fetch it again.")
        return Extractor(model, packing=settings.packing, batch_tokens=settings.batch_tokens)

    def adopt(self, model: Any) -> None:
        """Use a model that is already loaded, in place of loading these weights again."""
        if not holds_weights(model, self.files.weights()):
            raise InputError(f"The model that was passed does not have the weights of {self.name}.")
        if model.training:
            raise InputError("The model that was passed is in training mode. Call its `eval()`.")
        self.extractor = Extractor(model)

    def unload(self) -> None:
        """Free the weights, if they were loaded."""
        if vars(self).pop("extractor", None):
            gc.collect()
            torch.cuda.empty_cache()

    def run(
        self,
        tokens: Sequence[Tokens],
        batches: Sequence[Sequence[Pack]],
        sites: Sequence[Site],
        progress: bool = False,
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Yield each batch's row numbers and its (row, site, width) states, on the CPU."""

        def states(batch: Sequence[Pack]) -> Tensor:
            return self.extractor.run(tokens, batch, sites)

        return self.map(states, tokens, batches, "Extracting" if progress else None)

    def map(
        self,
        compute: Callable[[Sequence[Pack]], Tensor],
        tokens: Sequence[Tokens],
        batches: Sequence[Sequence[Pack]],
        progress: str | None = None,
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Yield each batch's row numbers and result. A batch that exhausts memory is halved."""
        pending, total = deque(batches), sum(map(size_of, batches))
        with tqdm(
            desc=progress,
            total=total,
            unit="token",
            unit_scale=True,
            mininterval=1,
            disable=not progress,
        ) as bar:
            while pending:
                batch = pending.popleft()
                rows, size = rows_of(batch), size_of(batch)
                if size <= self._room or len(rows) == 1:
                    result = unless_out_of_memory(partial(compute, batch), len(rows))
                    if result is not None:
                        yield rows, result.cpu()
                        bar.update(size)
                        continue
                    self._room = 0.75 * size
                pending.extendleft(reversed(halve(tokens, batch)))

    def count_parameters(self) -> int:
        """From the config alone."""
        with torch.device("meta"):
            trusted = self.settings.trust_remote_code
            shell = transformers.AutoModelForCausalLM.from_config(
                self.config, trust_remote_code=trusted
            )
        return shell.num_parameters()


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Turn the loaders' failures into one message."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(explain_failure(name, error)) from error


def require_reachable(name: str) -> None:
    """Raise now if a model that will be needed later cannot be found."""
    with _loading(name):
        ModelFiles(str(Path(name).expanduser()), None)


def fastest_dtype(device: torch.device) -> str:
    """A half-precision type where the hardware has one; emulated, it is ten times slower."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bfloat16" if major >= 8 else "float16" if major == 7 else "float32"
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "sve_bf16"))
        return "bfloat16" if native else "float32"
    return "bfloat16"


def _require_causal(name: str, config: Any) -> None:
    # AutoModelForCausalLM also accepts BERT and BART, whose tokens see what follows them.
    kind = type(config)
    is_encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    )
    is_known = (
        kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        or "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    )
    looks_ahead = getattr(config.get_text_config(), "use_bidirectional_attention", None)
    if is_encoder or config.is_encoder_decoder or looks_ahead in (True, "all") or not is_known:
        raise InputError(
            f"{name} ({config.model_type}) is not a causal language model. Name a decoder-only "
            "model, such as a Llama, a Qwen or GPT-2."
        )

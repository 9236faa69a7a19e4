"""A causal language model whose weights load only when a forward pass is needed."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch import Tensor
from tqdm.auto import tqdm

from layermix.datamodules.activations import Origin, Site
from layermix.datamodules.cache import cache_root
from layermix.datamodules.errors import InputError
from layermix.llm.extractor import Extractor, rows_of
from layermix.llm.packing import Pack
from layermix.llm.settings import LLMSettings
from layermix.llm.tokens import TextEncoder, Tokens
from layermix.llm.weights import resolve_revision, weights_digest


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
        folder = Path(settings.name).expanduser()
        self.name = str(folder.resolve()) if folder.is_dir() else settings.name
        with self._loading():
            commit = resolve_revision(self.name, settings.revision)
            self._source: dict[str, Any] = {
                "revision": commit,
                "trust_remote_code": settings.trust_remote_code,
            }
            config = transformers.AutoConfig.from_pretrained(self.name, **self._source)
            _require_causal(self.name, config)
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, **self._source)
            text_config = config.get_text_config()
            self.encoder = _encoder(settings, tokenizer, text_config, plain_template)
            weights = weights_digest(self.name, commit, cache_root(cache_dir) / "digests")

        self.layers: int = text_config.num_hidden_layers
        self.width: int = text_config.hidden_size
        dtype = fastest_dtype(device) if settings.dtype == "auto" else settings.dtype
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.origin = Origin(
            model=self.name,
            revision=commit,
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
        with self._loading():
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
        work = [len(batch) * batch[0].length for batch in batches]
        with tqdm(
            desc="Extracting",
            total=sum(work),
            unit="token",
            unit_scale=True,
            mininterval=1,
            disable=not progress,
        ) as bar:
            for batch, size in zip(batches, work, strict=True):
                yield rows_of(batch), self.extractor.run(tokens, batch, sites).cpu()
                bar.update(size)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        """Turn the loaders' failures into one message."""
        try:
            yield
        except InputError:
            raise
        except (OSError, ValueError) as error:
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"{self.name} comes with its own Python code. If you trust it, pass "
                    "--llm.trust_remote_code true."
                ) from error
            raise InputError(f"Cannot load the model {self.name}: {error}") from error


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


def _encoder(
    settings: LLMSettings, tokenizer: Any, config: Any, plain_template: str
) -> TextEncoder:
    has_template = bool(tokenizer.chat_template)
    if settings.format == "chat" and not has_template:
        raise InputError(f"{settings.name} has no chat template. Use --llm.format plain.")
    chat = has_template and settings.format != "plain"
    format: Literal["plain", "chat"] = "chat" if chat else "plain"
    template = settings.template or ("{prompt}" if chat else plain_template)
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    max_length = min(limit, settings.max_length) if limit and limit > 0 else settings.max_length
    return TextEncoder(tokenizer, format, template, max_length)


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

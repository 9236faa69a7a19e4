"""Loading a model's config, tokenizer and weights, and saying why when one cannot be used."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
lazy from transformers.quantizers import AutoHfQuantizer  # slow to import

from layermix.core.errors import InputError
from layermix.llm.architecture import find_decoder
from layermix.llm.memory import is_out_of_memory
from layermix.llm.settings import LLMSettings
from layermix.llm.weights import ADAPTER_FILES, ModelFiles, explain_failure


class Loader:
    """Making one reads the config alone, and refuses a model that is not causal."""

    def __init__(self, settings: LLMSettings, device: torch.device) -> None:
        folder = Path(settings.name).expanduser()
        self.name = str(folder.resolve()) if folder.is_dir() else settings.name
        self._trust = {"trust_remote_code": settings.trust_remote_code}
        self._device_map = settings.device_map or {"": device}
        with loading(self.name):
            self.files = ModelFiles(self.name, settings.revision)
            # Without peft, transformers would pass over the adapter in silence.
            if self.files.adapter and not find_spec("peft"):
                raise InputError(f"{self.name} holds a PEFT adapter. Run `pip install peft`.")
            self.config = self._load(transformers.AutoConfig, self.files.base)
        self._kind = _model_class(self.name, self.config)

    def tokenizer(self, layout: int) -> Any:
        """An adapter's own, if it has one, else that of its base."""
        with loading(self.name):
            has_own = self.files.base is self.files or self.files.fetch("tokenizer_config.json")
            files = self.files if has_own else self.files.base
            tokenizer = self._load(transformers.AutoTokenizer, files)
            if layout == 1 or type(tokenizer).__name__ != "MistralCommonBackend":
                return tokenizer
            # transformers prefers it when mistral-common is installed, and it has no chat template.
            usual = self._load(transformers.AutoTokenizer, files, mistral_format=False)
            return usual if usual.chat_template else tokenizer

    def dtype(self, asked: str) -> torch.dtype:
        """The type that the model will run in. Raises if its quantisation cannot run here."""
        dtype, configs = getattr(torch, asked), (self.config, self.config.get_text_config())
        stated = next(
            filter(None, (getattr(c, "quantization_config", None) for c in configs)), None
        )
        if not stated:
            return dtype
        with loading(self.name):
            quantiser = AutoHfQuantizer.from_config(stated, pre_quantized=True)
            try:
                quantiser.validate_environment(device_map=self._device_map, weights_only=True)
            except RuntimeError as error:
                raise InputError(
                    f"{self.name} is quantised, and cannot run here: {error}"
                ) from error
            return quantiser.update_dtype(dtype)

    def network(self, dtype: torch.dtype) -> tuple[Any, bool]:
        """The model with its weights, and whether the files hold its output head."""
        files = self.files
        with loading(self.name):
            model, report = self._load(
                self._kind,
                files.base,
                dtype=dtype,
                device_map=self._device_map,
                output_loading_info=True,
            )
            if files.base is not files:
                files.weights(ADAPTER_FILES)
                model.load_adapter(str(files.folder))
        # transformers fills a missing weight with noise and carries on.
        decoder, head = find_decoder(model), model.get_output_embeddings()
        names = {module: f"{name}." for name, module in model.named_modules()}
        missing = sorted(report["missing_keys"])
        if lacking := [key for key in missing if key.startswith(names[decoder])]:
            raise InputError(f"{self.name} lacks the weight {lacking[0]}. Save or fetch it again.")
        return model.eval(), head in names and f"{names[head]}weight" not in missing

    def count_parameters(self) -> int:
        with torch.device("meta"):
            return self._kind.from_config(self.config, **self._trust).num_parameters()

    def _load(self, kind: Any, files: ModelFiles, **options: Any) -> Any:
        return kind.from_pretrained(files.name, **files.options, **self._trust, **options)


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn the loaders' failures into one message."""
    try:
        yield
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"{name} needs a package that is not installed: {error}") from error
    except Exception as error:
        if is_out_of_memory(error):
            raise InputError(
                f"{name} does not fit in memory. Use --llm.dtype bfloat16, --llm.device_map auto "
                "or a smaller model."
            ) from error
        if isinstance(error, OSError | ValueError | SafetensorError):
            raise InputError(explain_failure(name, error)) from error
        raise


def _model_class(name: str, config: Any) -> Any:
    # AutoModelForCausalLM also accepts BERT and BART, whose tokens see what follows them.
    kind, text = type(config), config.get_text_config()
    is_encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    )
    looks_ahead = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    if not (is_encoder or looks_ahead or config.is_encoder_decoder or text.is_encoder_decoder):
        own_code = getattr(config, "auto_map", {})
        if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in own_code:
            return transformers.AutoModelForCausalLM
        if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
    raise InputError(
        f"{name} ({config.model_type}) is not a causal language model. Name a decoder-only "
        "model, such as a Llama, a Qwen or GPT-2."
    )

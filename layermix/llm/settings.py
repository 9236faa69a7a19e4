"""The `--llm.*` options."""

from dataclasses import dataclass, fields, replace
from typing import Literal

from layermix.core.errors import InputError
from layermix.core.sites import Pooling

DType = Literal["auto", "float32", "bfloat16", "float16"]
ENTAILMENT_MODEL = "facebook/bart-large-mnli"


@dataclass(frozen=True)
class LLMSettings:
    """The language model, and how text reaches it.

    Args:
        name: A Hugging Face hub id or a local folder.
        revision: A branch, tag or commit on the hub.
        dtype: `auto` is the fastest type that the device supports natively.
        format: `auto` is `chat` if the tokenizer has a chat template, else `plain`.
        template: Wraps the prompt, as in "Q: {prompt}\\nA:". A named dataset brings its own for
            the plain format.
        max_length: Most tokens in a row; the model's own limit applies if it is lower.
        poolings: What to cache of a response: its `last` token, the `mean` or `max` over it, or
            the last `prompt` token.
        signal: What to cache of a block: its output, its attention heads' or its MLP's.
        layers: The layers to cache, as in [8,12,-1], where -1 is the last. The default is all.
        packing: Compute shared prefixes once, where that is exact for the model.
        batch_tokens: Tokens in a forward pass. The default depends on the device.
        device_map: Spread one model over several GPUs, for example with `auto`.
        trust_remote_code: Run the Python code that comes with the model.
    """

    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    revision: str | None = None
    dtype: DType = "auto"
    format: Literal["auto", "plain", "chat"] = "auto"
    template: str | None = None
    max_length: int = 8192
    poolings: tuple[Pooling, ...] = ("last", "mean")
    layers: tuple[int, ...] = ()
    packing: bool = True
    batch_tokens: int | None = None
    device_map: str | None = None
    trust_remote_code: bool = False
    signal: Literal["output", "heads", "mlp"] = "output"

    def __post_init__(self) -> None:
        if self.template is not None and self.template.count("{prompt}") != 1:
            raise InputError("--llm.template must contain {prompt} exactly once.")
        if self.max_length < 2:
            raise InputError("--llm.max_length must be at least 2.")
        if self.batch_tokens is not None and self.batch_tokens < 1:
            raise InputError("--llm.batch_tokens must be at least 1.")
        known = {"last", "mean", "max", "prompt"}.intersection(self.poolings)
        if not self.poolings or len(known) < len(self.poolings):
            raise InputError("--llm.poolings takes last, mean, max or prompt, as in [last,mean].")
        if self.signal not in ("output", "heads", "mlp"):
            raise InputError("--llm.signal must be output, heads or mlp.")


@dataclass(frozen=True)
class ModelSettings:
    """How a detector loads its model. What is left out is as in training.

    Args:
        name: Another hub id or folder that holds the same model.
        dtype: Another precision, which moves scores slightly.
        device_map: Spread the model over several GPUs, for example with `auto`.
        trust_remote_code: Run the Python code that comes with the model.
    """

    name: str | None = None
    dtype: DType | None = None
    device_map: str | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True)
class GenerationSettings:
    """How the model answers.

    Args:
        max_new_tokens: The longest answer. One that it cuts off gets no label.
        temperature: 0 is greedy; above it, answers are sampled.
        top_p: Sample among the likeliest tokens that hold this much probability.
        single_line: End an answer at its first line break, for models that run on.
        batch_size: Prompts answered at once.
        top_k: Sample among this many of the likeliest tokens. It applies before top_p.
        single_sentence: End an answer where its second sentence would begin.
    """

    max_new_tokens: int = 192
    temperature: float = 0.0
    top_p: float = 1.0
    single_line: bool | None = None
    batch_size: int = 64
    top_k: int | None = None
    single_sentence: bool = False

    def __post_init__(self) -> None:
        if min(self.max_new_tokens, self.batch_size) < 1:
            raise InputError("max_new_tokens and batch_size must be at least 1.")
        if not (self.temperature >= 0 and 0 < self.top_p <= 1):
            raise InputError("temperature must be at least 0, and top_p above 0 and at most 1.")
        if self.top_k is not None and self.top_k < 1:
            raise InputError("top_k must be at least 1.")


@dataclass(frozen=True)
class SamplingSettings:
    """More answers to each labelled question, for the methods that measure how they differ.

    Args:
        n: Samples a question. The published methods draw 10.
        temperature: Of the samples.
        top_p: Of the samples.
        top_k: Of the samples.
        max_new_tokens: The longest sample. The default is that of the answers.
        single_sentence: End a sample with its first sentence, even if the answers go on.
        entropy: Also write the samples' semantic entropy, which needs the entailment model.
    """

    n: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    max_new_tokens: int | None = None
    single_sentence: bool = False
    entropy: bool = True

    def __post_init__(self) -> None:
        is_default = all(getattr(self, f.name) == f.default for f in fields(self))
        if self.n < 2 and not is_default:
            raise InputError("Samples are compared with each other. Set --sampling.n to 2 or more.")
        if not self.temperature > 0:
            raise InputError("--sampling.temperature must be above 0, or all samples are the same.")
        self.applied_to(GenerationSettings())

    def applied_to(self, answers: GenerationSettings) -> GenerationSettings:
        """The settings that draw samples of such answers."""
        length = answers.max_new_tokens if self.max_new_tokens is None else self.max_new_tokens
        return replace(
            answers,
            max_new_tokens=length,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            single_sentence=self.single_sentence or answers.single_sentence,
        )

"""Hallucination detectors on a language model's hidden states."""

import importlib
from typing import TYPE_CHECKING, Any

from layermix.commands import COMMANDS

if TYPE_CHECKING:
    from layermix.commands.adapt import adapt as adapt
    from layermix.commands.compare import compare as compare
    from layermix.commands.evaluate import evaluate as evaluate
    from layermix.commands.extract import extract as extract
    from layermix.commands.extract import load_data as load_data
    from layermix.commands.generate import generate as generate
    from layermix.commands.runs import runs as runs
    from layermix.commands.score import score as score
    from layermix.commands.serve import serve as serve
    from layermix.commands.study import study as study
    from layermix.commands.train import train as train
    from layermix.core.errors import InputError as InputError
    from layermix.core.rows import Row as Row
    from layermix.detection.detector import Detector as Detector
    from layermix.detection.target import Target as Target
    from layermix.llm.settings import LLMSettings as LLMSettings
    from layermix.llm.settings import ModelSettings as ModelSettings
    from layermix.sources.settings import DataSettings as DataSettings

# Imported on first use, so that `layermix --help` does not wait for torch.
_MODULES = {name: f"commands.{name}" for name in COMMANDS} | {
    "DataSettings": "sources.settings",
    "Detector": "detection.detector",
    "InputError": "core.errors",
    "LLMSettings": "llm.settings",
    "ModelSettings": "llm.settings",
    "Row": "core.rows",
    "Target": "detection.target",
    "load_data": "commands.extract",
}


def __dir__() -> list[str]:
    return sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

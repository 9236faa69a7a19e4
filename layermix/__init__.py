"""Hallucination detectors on a language model's hidden states."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from layermix.calibration import Target
    from layermix.datamodules.errors import InputError
    from layermix.datamodules.examples import DataSettings
    from layermix.detector import Detector
    from layermix.llm.settings import LLMSettings, ModelSettings
    from layermix.preparation import load_data

__all__ = [
    "DataSettings",
    "Detector",
    "InputError",
    "LLMSettings",
    "ModelSettings",
    "Target",
    "load_data",
]

# Imported on first use, so that `layermix --help` does not wait for torch.
_MODULES = {
    "DataSettings": "datamodules.examples",
    "Detector": "detector",
    "InputError": "datamodules.errors",
    "LLMSettings": "llm.settings",
    "ModelSettings": "llm.settings",
    "Target": "calibration",
    "load_data": "preparation",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

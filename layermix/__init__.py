"""Hallucination detectors on a language model's hidden states."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from layermix.core.errors import InputError
    from layermix.detection.calibration import Target
    from layermix.detection.detector import Detector
    from layermix.fitting.preparation import load_data
    from layermix.llm.settings import LLMSettings, ModelSettings
    from layermix.sources.examples import DataSettings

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
    "DataSettings": "sources.examples",
    "Detector": "detection.detector",
    "InputError": "core.errors",
    "LLMSettings": "llm.settings",
    "ModelSettings": "llm.settings",
    "Target": "detection.calibration",
    "load_data": "fitting.preparation",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

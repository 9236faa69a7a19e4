"""Examples and their sources, the activation cache, folds and the data module."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from layermix.datamodules.module import ActivationDataModule

__all__ = ["ActivationDataModule"]


def __getattr__(name: str) -> Any:
    # On demand, so that reading a table or listing the cache does not wait for Lightning.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from layermix.datamodules.module import ActivationDataModule

    return ActivationDataModule

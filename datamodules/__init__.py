"""Examples and their sources, the activation cache, folds and the data module."""

# Lazy, so that reading a table or listing the cache does not wait for Lightning.
lazy from layermix.datamodules.module import ActivationDataModule

__all__ = ["ActivationDataModule"]

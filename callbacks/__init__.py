"""Lightning callbacks."""

from layermix.callbacks.predictions import Predictions

__all__ = ["Predictions"]

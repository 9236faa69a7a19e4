"""Lightning callbacks."""

from layermix.callbacks.epochs import EpochProgress, TrainingCurves
from layermix.callbacks.predictions import Predictions

__all__ = ["EpochProgress", "Predictions", "TrainingCurves"]

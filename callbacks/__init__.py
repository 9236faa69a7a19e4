"""Lightning callbacks."""

from layermix.callbacks.epochs import EpochProgress, SeedEachEpoch, TrainingCurves
from layermix.callbacks.predictions import Predictions

__all__ = ["EpochProgress", "Predictions", "SeedEachEpoch", "TrainingCurves"]

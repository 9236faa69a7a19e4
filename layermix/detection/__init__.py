"""Detectors: their stored form, calibration and scoring."""

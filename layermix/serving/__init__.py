"""HTTP over a Detector."""

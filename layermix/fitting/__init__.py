"""Fitting probes, nested evaluation, statistics and controls."""

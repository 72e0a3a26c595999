"""Scoring of models, interpolation baselines and saved maps against ground-truth maps."""

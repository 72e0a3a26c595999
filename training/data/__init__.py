"""Datasets and batch sources."""

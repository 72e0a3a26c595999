"""Readers of survey logs and building footprints."""

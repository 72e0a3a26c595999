"""Georeferenced coverage maps from drive-test logs. This package requires the `geo` extra."""

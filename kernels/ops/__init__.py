"""Validation, dispatch and autograd for each operation."""

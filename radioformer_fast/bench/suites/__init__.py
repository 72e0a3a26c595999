"""The timing cases of `radioformer bench`."""

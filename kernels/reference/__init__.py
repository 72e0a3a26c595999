"""One PyTorch or NumPy reference implementation for each operation."""

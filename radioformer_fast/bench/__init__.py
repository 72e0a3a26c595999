"""Timing benchmarks against other runtimes (`radioformer bench`), and accuracy studies (`accuracy`)."""

"""Training, its data, evaluation, and the paper's experiments."""

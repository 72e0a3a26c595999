"""The path-loss model and the Bayesian prior. Nothing here is a neural network."""

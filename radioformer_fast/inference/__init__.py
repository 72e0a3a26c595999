"""From validated inputs to radio maps."""

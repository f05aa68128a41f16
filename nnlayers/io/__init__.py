"""Files: parameters, checkpoints and networks."""

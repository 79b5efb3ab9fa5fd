"""The run folder, checkpoints and sweeps."""

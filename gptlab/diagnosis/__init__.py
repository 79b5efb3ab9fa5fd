"""What can be known before a run: the set-up, the plan's problems, real timings and tuning."""

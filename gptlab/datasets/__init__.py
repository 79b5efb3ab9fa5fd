"""Prepared data as a run uses it: its description, its steps, its validation and its prompts."""

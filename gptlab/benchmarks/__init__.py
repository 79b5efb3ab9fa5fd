"""Suites and their baselines."""

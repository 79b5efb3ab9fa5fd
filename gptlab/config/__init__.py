"""Typed schemas for `conf/`, and the command line. Nothing here imports torch."""

"""Settle every `auto` before launch. Start at `plan.py`. Nothing here imports torch."""

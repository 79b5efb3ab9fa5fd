"""Settle every `auto` before launch."""

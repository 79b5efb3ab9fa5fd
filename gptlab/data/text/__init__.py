"""Pretraining's data: tokenizers, and a corpus as one stream of tokens."""

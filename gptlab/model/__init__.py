"""The GPT and its loss, in plain PyTorch."""

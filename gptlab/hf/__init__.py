"""Hugging Face models: transformers, peft and bitsandbytes, which are imported only when they are used."""

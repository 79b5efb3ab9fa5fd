"""What is particular to each family of models in a GGUF file. `gguf_families` lists them."""

# The classic shape: 124M parameters with data.tokenizer=openai-community/gpt2.
arch: gpt2
n_layer: 12
d_model: 768
n_head: 12

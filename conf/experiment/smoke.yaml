# @package _global_
# A few seconds of training, to see that an install works.
model:
  n_layer: 2
  d_model: 64
data:
  tokenizer: byte
  max_tokens: 100000
train:
  seq_len: 64
  max_steps: 20
  sample_tokens: 40

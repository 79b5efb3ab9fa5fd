# @package _global_
# The loss of nanoGPT's CPU recipe (1.88 on tiny Shakespeare) from a sixth of its tokens.
defaults:
  - override /data: shakespeare

model:
  n_layer: 2
  d_model: 128
  n_head: 4
data:
  tokenizer: char
  val_fraction: 0.1
train:
  batch_size: 12
  seq_len: 64
  max_steps: 333
  val_every: 111

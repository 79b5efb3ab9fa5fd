# @package _global_
# The loss of nanoGPT's CPU recipe (1.88 on tiny Shakespeare) from a sixth of its tokens.
defaults:
  - override /data: shakespeare

# So short a run gains little from a wide MLP or from more key and value heads, and they take time.
model:
  n_layer: 2
  d_model: 96
  d_mlp: 128
  n_head: 4
  n_kv_head: 1
  rope_theta: 100  # wavelengths that suit a context of 64
data:
  tokenizer: char
  val_fraction: 0.1
train:
  batch_size: 20
  seq_len: 64
  max_steps: 200
  val_every: 100
optim:
  lr: 0.035
  embedding_lr: 0.008
  momentum: 0.8
  warmup: 2
  decay_fraction: 0.8

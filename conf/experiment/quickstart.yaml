# @package _global_
# What `make train` runs: a minute on the default corpus, on any device.
model:
  n_layer: 2
  d_model: 128
train:
  batch_size: 16
  seq_len: 64
  max_time: 60s

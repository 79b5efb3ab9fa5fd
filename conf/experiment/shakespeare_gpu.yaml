# @package _global_
# The shape and the data of nanoGPT's GPU recipe, which reaches 1.47 on tiny Shakespeare.
defaults:
  - override /model: gpt_micro
  - override /data: shakespeare

model:
  dropout: 0.2
data:
  tokenizer: char
  val_fraction: 0.1
train:
  batch_size: 64
  seq_len: 256
  max_steps: 600
optim:
  embedding_lr: 0.004

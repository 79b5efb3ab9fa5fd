# @package _global_
# The shape and the data of nanoGPT's GPU recipe, which reaches 1.47 on tiny Shakespeare.
defaults:
  - override /model: gpt_micro
  - override /data: shakespeare

model:
  dropout: 0.2
  tied: true
data:
  tokenizer: char
  val_fraction: 0.1
train:
  batch_size: 64
  seq_len: 256
  max_steps: 600
  average: 0
optim:
  lr: 0.015
  weight_decay: 0.1
  quick_muon: false
  embedding_lr: 0.004

# @package _global_
# What `make train` runs: a minute on the default corpus, on any device.
train:
  max_time: 60s

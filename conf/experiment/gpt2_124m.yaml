# @package _global_
# GPT-2's shape and tokenizer on educational web pages, for 20 tokens a parameter.
defaults:
  - override /model: gpt2
  - override /data: fineweb_edu

data:
  tokenizer: openai-community/gpt2
  max_tokens: 2500000000
train:
  seq_len: 1024

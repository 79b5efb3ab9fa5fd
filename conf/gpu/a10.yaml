defaults:
  - 24gb
  - _self_

name: a10
memory_gb: 22.5     # what it offers of its nominal 24
precision: bf16     # native on this card
batch_size: 192     # the largest micro-batch; the plan lowers it to fit
accumulation: auto  # gradient accumulation, as needed; a number sets the global batch size
compile: auto       # or false, default, reduce-overhead, max-autotune
card:
  name: A10
  match: '\bA10$'
  tflops: 125       # dense bf16 peak with fp32 accumulation
  bandwidth: 600    # GB/s
  ceiling: 0.5      # of the peak; a judgement: 150 W hold it back

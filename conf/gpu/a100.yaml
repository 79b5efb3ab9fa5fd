defaults:
  - h100
  - _self_

name: a100
memory_gb: 80       # also sold with 40; the plan never exceeds what is free
precision: bf16     # native on this card
batch_size: 512     # the largest micro-batch; the plan lowers it to fit
accumulation: auto  # gradient accumulation, as needed; a number sets the global batch size
compile: auto       # or false, default, reduce-overhead, max-autotune
card:
  name: A100
  match: '\bA100\b'
  tflops: 312       # dense bf16 peak with fp32 accumulation
  bandwidth: 2039   # GB/s
  ceiling: 0.5      # of the peak; fitted to a published figure
  fp8: false

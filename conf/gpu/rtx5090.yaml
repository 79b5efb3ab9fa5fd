defaults:
  - 24gb
  - _self_

name: rtx5090
memory_gb: 32
precision: bf16     # native on this card
batch_size: 192     # the largest micro-batch; the plan lowers it to fit
accumulation: auto  # gradient accumulation, as needed; a number sets the global batch size
compile: auto       # or false, default, reduce-overhead, max-autotune
card:
  name: RTX 5090
  match: 'RTX 5090$'
  tflops: 209.5     # dense bf16 peak with fp32 accumulation
  bandwidth: 1792   # GB/s
  ceiling: 0.85     # of the peak; fitted to the RTX 4090's published figures
  fp8: true

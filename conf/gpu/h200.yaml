defaults:
  - h100
  - _self_

name: h200
memory_gb: 141
precision: bf16     # native on this card
batch_size: 512     # the largest micro-batch; the plan lowers it to fit
accumulation: auto  # gradient accumulation, as needed; a number sets the global batch size
compile: auto       # or false, default, reduce-overhead, max-autotune
card:
  name: H200
  match: 'H200$'
  tflops: 989       # dense bf16 peak with fp32 accumulation
  bandwidth: 4800   # GB/s
  fp8: true

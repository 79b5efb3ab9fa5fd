defaults:
  - 24gb
  - _self_

name: l4
memory_gb: 22.5     # what it offers of its nominal 24
precision: bf16     # native on this card
batch_size: 192     # the largest micro-batch; the plan lowers it to fit
accumulation: auto  # gradient accumulation, as needed; a number sets the global batch size
compile: auto       # or false, default, reduce-overhead, max-autotune
card:
  name: L4
  match: '\bL4$'
  tflops: 121       # dense bf16 peak with fp32 accumulation
  bandwidth: 300    # GB/s
  ceiling: 0.45     # of the peak; a judgement: 72 W hold it back
  fp8: true

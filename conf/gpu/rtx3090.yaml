defaults:
  - 24gb
  - _self_

name: rtx3090
memory_gb: 24
precision: bf16     # native on this card
batch_size: 192     # the most sequences in one forward pass; the plan lowers it to fit
accumulation: auto  # as many passes as the step needs; a number sets the step's size
compile: auto       # or false, default, reduce-overhead, max-autotune
card:
  name: RTX 3090
  match: 'RTX 3090$'
  tflops: 71        # dense bf16 peak with fp32 accumulation

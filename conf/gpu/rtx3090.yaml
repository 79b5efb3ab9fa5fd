defaults:
  - 24gb
  - _self_

name: rtx3090
memory_gb: 24
precision: bf16     # native on this card
batch_size: 192     # the largest micro-batch; the plan lowers it to fit
accumulation: auto  # gradient accumulation, as needed; a number sets the global batch size
compile: auto       # or false, default, reduce-overhead, max-autotune
card:
  name: RTX 3090
  match: 'RTX 3090$'
  tflops: 71        # dense bf16 peak with fp32 accumulation
  bandwidth: 936    # GB/s
  ceiling: 0.85     # of the peak; fitted to the RTX 4090's published figures

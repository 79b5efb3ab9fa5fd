defaults:
  - 8gb
  - _self_

name: rtx4060
memory_gb: 8
precision: bf16     # native on this card
batch_size: 64      # the largest micro-batch; the plan lowers it to fit
accumulation: auto  # gradient accumulation, as needed; a number sets the global batch size
compile: auto       # or false, default, reduce-overhead, max-autotune
card:
  name: RTX 4060
  match: 'RTX 4060$'
  tflops: 30.2      # dense bf16 peak with fp32 accumulation
  bandwidth: 272    # GB/s
  ceiling: 0.85     # of the peak; fitted to the RTX 4090's published figures
  fp8: true

defaults:
  - 16gb
  - _self_

name: rtx5060ti
memory_gb: 16       # also sold with 8; the plan never exceeds what is free
precision: bf16     # native on this card
batch_size: 128     # the largest micro-batch; the plan lowers it to fit
accumulation: auto  # gradient accumulation, as needed; a number sets the global batch size
compile: auto       # or false, default, reduce-overhead, max-autotune
card:
  name: RTX 5060 Ti
  match: 'RTX 5060 Ti$'
  tflops: 47.4      # dense bf16 peak with fp32 accumulation
  bandwidth: 448    # GB/s
  ceiling: 0.85     # of the peak; fitted to the RTX 4090's published figures
  fp8: true

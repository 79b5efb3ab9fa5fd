defaults:
  - 12gb
  - _self_

name: rtx2080ti
memory_gb: 11
precision: fp16     # this card has no bf16; the loss is scaled
batch_size: 96      # the largest micro-batch; the plan lowers it to fit
accumulation: auto  # gradient accumulation, as needed; a number sets the global batch size
compile: auto       # or false, default, reduce-overhead, max-autotune
card:
  name: RTX 2080 Ti
  match: 'RTX 2080 Ti$'
  tflops: null      # not confirmed, so MFU is against a measured matrix product

defaults:
  - 16gb
  - _self_

name: v100
memory_gb: 32       # also sold with 16; the plan never exceeds what is free
precision: fp16     # this card has no bf16; the loss is scaled
batch_size: 128     # the largest micro-batch; the plan lowers it to fit
accumulation: auto  # gradient accumulation, as needed; a number sets the global batch size
compile: auto       # or false, default, reduce-overhead, max-autotune
card:
  name: V100
  match: '\bV100\b'
  tflops: 125       # dense fp16 peak with fp32 accumulation
  bandwidth: 900    # GB/s

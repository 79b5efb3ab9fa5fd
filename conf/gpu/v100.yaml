defaults:
  - 16gb
  - _self_

name: v100
memory_gb: 32       # also sold with 16; the plan never exceeds what is free
precision: fp16     # this card has no bf16; the loss is scaled
batch_size: 128     # the most sequences in one forward pass; the plan lowers it to fit
accumulation: auto  # as many passes as the step needs; a number sets the step's size
compile: auto       # or false, default, reduce-overhead, max-autotune
card:
  name: V100
  match: '\bV100\b'
  tflops: 125       # dense fp16 peak with fp32 accumulation

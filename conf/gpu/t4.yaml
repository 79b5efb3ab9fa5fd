defaults:
  - 16gb
  - _self_

name: t4
memory_gb: 15       # what it offers of its nominal 16
precision: fp16     # this card has no bf16; the loss is scaled
batch_size: 128     # the largest micro-batch; the plan lowers it to fit
accumulation: auto  # gradient accumulation, as needed; a number sets the global batch size
compile: auto       # or false, default, reduce-overhead, max-autotune
card:
  name: T4
  match: '\bT4\b'
  tflops: 65        # dense fp16 peak with fp32 accumulation
  bandwidth: 320    # GB/s
  ceiling: 0.35     # of the peak; a judgement: 70 W hold it back

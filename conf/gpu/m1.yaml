defaults:
  - mps
  - _self_

name: m1
precision: fp32     # or bf16, fp16
batch_size: 32      # the largest micro-batch; the plan lowers it to fit
accumulation: auto  # gradient accumulation, as needed; a number sets the global batch size
compile: false      # or default
card:
  name: Apple M1
  match: '\bM1\b'   # a Pro or a Max too, which is measured where it is present
  tflops: 2.6       # Apple's fp32 figure for 8 GPU cores
  bandwidth: 68     # GB/s
  memory_gb: 8      # of the basic model; gpu.memory_gb gives another

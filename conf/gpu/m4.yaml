defaults:
  - mps
  - _self_

name: m4
precision: fp32     # or bf16, fp16
batch_size: 32      # the largest micro-batch; the plan lowers it to fit
accumulation: auto  # gradient accumulation, as needed; a number sets the global batch size
compile: false      # or default
card:
  name: Apple M4
  match: '\bM4\b'   # a Pro or a Max too, which is measured where it is present
  tflops: 4.3       # Apple gives none; an estimate from its 10 cores' clock
  bandwidth: 120    # GB/s
  memory_gb: 16     # of the basic model; gpu.memory_gb gives another

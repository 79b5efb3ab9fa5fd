defaults:
  - mps
  - _self_

name: m3
precision: fp32     # or bf16, fp16
batch_size: 32      # the largest micro-batch; the plan lowers it to fit
accumulation: auto  # gradient accumulation, as needed; a number sets the global batch size
compile: false      # or default
card:
  name: Apple M3
  match: '\bM3\b'   # a Pro or a Max too, which is measured where it is present
  tflops: 3.6       # Apple gives none, so the M2's, with as many cores
  bandwidth: 100    # GB/s
  memory_gb: 8      # of the basic model; gpu.memory_gb gives another

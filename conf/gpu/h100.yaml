# Data-centre cards with 80 GB.
name: h100
device: cuda
memory_gb: 80
precision: bf16     # native on these cards
batch_size: 512     # the largest micro-batch; the plan lowers it to fit
accumulation: auto  # gradient accumulation, as needed; a number sets the global batch size
compile: auto       # or false, default, reduce-overhead, max-autotune
card:               # no name: as a tier, this file suits any card
  match: 'H100 (80GB HBM3|SXM)'
  tflops: 989       # dense bf16 peak with fp32 accumulation
  bandwidth: 3350   # GB/s
  fp8: true

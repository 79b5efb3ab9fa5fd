defaults:
  - h100
  - _self_

name: h100pcie
memory_gb: 80
precision: bf16     # native on this card
batch_size: 512     # the largest micro-batch; the plan lowers it to fit
accumulation: auto  # gradient accumulation, as needed; a number sets the global batch size
compile: auto       # or false, default, reduce-overhead, max-autotune
card:
  name: H100 PCIe
  match: 'H100 PCIe'
  tflops: 756       # dense bf16 peak with fp32 accumulation
  bandwidth: 2000   # GB/s
  fp8: true

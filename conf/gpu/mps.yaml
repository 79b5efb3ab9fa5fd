# Apple silicon. This path has never run on such a device.
name: mps
device: mps
precision: fp32     # or bf16, fp16
batch_size: 32      # the largest micro-batch; the plan lowers it to fit
accumulation: auto  # gradient accumulation, as needed; a number sets the global batch size
compile: false      # or default
card:
  memory_gb: 16     # for a plan that is made on another machine

# Apple silicon. This path has never run on such a device.
name: mps
device: mps
precision: fp32     # or bf16, fp16
batch_size: 32      # the most sequences in one forward pass; the plan lowers it to fit
accumulation: auto  # as many passes as the step needs; a number sets the step's size
compile: false      # or default

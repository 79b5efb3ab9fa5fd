# The processor, even where there is a GPU.
name: cpu
device: cpu
precision: auto     # bf16 where the processor has instructions for it, else fp32
batch_size: auto    # the most sequences in one forward pass; the plan lowers it to fit
accumulation: auto  # as many passes as the step needs; a number sets the step's size
compile: auto       # or false, default, reduce-overhead, max-autotune

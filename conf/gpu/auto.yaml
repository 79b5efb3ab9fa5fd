# The best device present: CUDA, then Apple's MPS, then the CPU.
name: auto
device: auto
precision: auto     # bf16 where it is native, fp16 on older cards, else fp32
batch_size: auto    # the most sequences in one forward pass; the plan lowers it to fit
accumulation: auto  # as many passes as the step needs; a number sets the step's size
compile: auto       # or false, default, reduce-overhead, max-autotune

# The best device present: CUDA, then Apple's MPS, then the CPU.
name: auto
device: auto
precision: auto     # bf16 where it is native, fp16 on older cards, else fp32
batch_size: auto    # the largest micro-batch; the plan lowers it to fit
accumulation: auto  # gradient accumulation, as needed; a number sets the global batch size
compile: auto       # or false, default, reduce-overhead, max-autotune

# The processor, even where there is a GPU.
name: cpu
device: cpu
precision: auto     # bf16 where the processor has instructions for it, else fp32
batch_size: auto    # the largest micro-batch; the plan lowers it to fit
accumulation: auto  # gradient accumulation, as needed; a number sets the global batch size
compile: auto       # or false, default, reduce-overhead, max-autotune

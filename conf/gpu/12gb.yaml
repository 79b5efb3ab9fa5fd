# Any NVIDIA card with 12 GB. On a larger card the plan stays within that.
name: 12gb
device: cuda
memory_gb: 12
precision: auto     # bf16 where it is native, else fp16 with loss scaling
batch_size: 96      # the largest micro-batch; the plan lowers it to fit
accumulation: auto  # gradient accumulation, as needed; a number sets the global batch size
compile: auto       # or false, default, reduce-overhead, max-autotune

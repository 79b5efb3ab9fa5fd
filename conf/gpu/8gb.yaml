# Any NVIDIA card with 8 GB. On a larger card the plan stays within that.
name: 8gb
device: cuda
memory_gb: 8
precision: auto     # bf16 where it is native, else fp16 with loss scaling
batch_size: 64      # the largest micro-batch; the plan lowers it to fit
accumulation: auto  # gradient accumulation, as needed; a number sets the global batch size
compile: auto       # or false, default, reduce-overhead, max-autotune

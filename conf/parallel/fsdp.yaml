# Each device holds a shard of the weights, the gradients and the optimizer's state.
name: fsdp

# Each device holds the whole model, and takes a share of each step.
name: ddp

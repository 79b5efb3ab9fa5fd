# One device, unless parallel.devices says more. Then ddp if the model fits one device, else fsdp.
name: auto

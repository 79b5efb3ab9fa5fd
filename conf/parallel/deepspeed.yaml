# ZeRO, with AdamW. Needs the deepspeed extra.
name: deepspeed

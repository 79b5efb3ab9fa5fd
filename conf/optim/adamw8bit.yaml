# AdamW with its moments stored in 8 bits, a quarter of their size. Needs bitsandbytes.
name: adamw8bit
lr: auto
schedule: linear

# Fused AdamW for everything.
name: adamw
lr: auto
schedule: linear

# Muon for the blocks' matrices; fused AdamW for embeddings, gains and biases.
name: muon
lr: auto
embedding_lr: auto
schedule: linear

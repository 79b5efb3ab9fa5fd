"""What runs a model of either kind: attention, CUDA graphs, the loss, generation and scoring."""

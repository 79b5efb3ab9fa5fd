"""Several devices and machines, on the engines of PyTorch, Lightning and DeepSpeed."""

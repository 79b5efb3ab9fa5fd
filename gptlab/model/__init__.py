"""The native GPT in plain PyTorch, and the shapes of models as the planner sees them."""

"""Update rules, the optimizers that apply them, and learning rate schedules."""

"""What a run does around its steps. Each callback saves its own state."""

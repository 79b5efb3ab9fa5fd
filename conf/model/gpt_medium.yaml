arch: modern
n_layer: 24
d_model: 1024
n_head: 8  # heads of 128 make attention a fifth faster than heads of 64

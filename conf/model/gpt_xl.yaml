arch: modern
n_layer: 48
d_model: 1600
n_head: 25

arch: modern
n_layer: 4
d_model: 128
n_head: 4

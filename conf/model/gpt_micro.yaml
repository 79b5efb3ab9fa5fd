arch: modern
n_layer: 6
d_model: 384
n_head: 6

arch: modern
n_layer: 36
d_model: 1280
n_head: 10

arch: modern
n_layer: 12
d_model: 768
n_head: 12

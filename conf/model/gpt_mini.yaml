arch: modern
n_layer: 8
d_model: 512
n_head: 8

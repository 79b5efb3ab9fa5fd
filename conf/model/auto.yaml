# Sized to the data, the device and the time.
arch: modern
n_layer: auto
d_model: auto
n_head: auto

# What all verbs share. gptlab makes its own folders and prints its own messages, so Hydra does neither.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}
  job:
    chdir: false

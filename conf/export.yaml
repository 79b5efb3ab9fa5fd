defaults:
  - export_defaults
  - command
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  help:
    template: |
      Write a run's model for other tools.

        gptlab export run=outputs/a to=my-model                            for transformers
        gptlab export run=outputs/a to=my-model.gguf format=gguf quantize=q8_0   for llama.cpp and Ollama
        gptlab export run=outputs/a to=my-adapter format=adapter           a LoRA run, not merged
        gptlab export run=outputs/a to=smaller prune=0.25 quantize=int8

        weights     auto for its result, or latest or best
        json=true   print what was written as JSON

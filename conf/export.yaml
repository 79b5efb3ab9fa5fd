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

        gptlab export run=outputs/a to=my-model format=ollama quantize=q4_k_m   with a Modelfile
        gptlab export run=outputs/a to=my-model.gguf format=gguf quantize=q8_0  for llama.cpp
        gptlab export run=outputs/a to=my-model dtype=bf16                      for transformers
        gptlab export run=outputs/a to=my-adapter format=adapter                LoRA, not merged
        gptlab export run=outputs/a to=smaller prune=0.25 quantize=int8

        format      hf, ollama, gguf, adapter or gguf_adapter
        push        also upload it to the Hub as USER/NAME, private unless public=true
        check       false does not serve a GGUF file to compare its answers with the run's
        temperature that it is served with; auto is the run's own, as in generate
        weights     auto for its result, or latest or best
        json=true   print what was written as JSON

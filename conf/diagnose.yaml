defaults:
  - diagnose_defaults
  - command
  - _self_
  - gpu: auto
  - model: auto
  - data: python
  - optim: muon
  - parallel: auto
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  help:
    template: |
      Check the set-up, and say what fits and how long it takes. It takes the keys of `train`.

        gptlab diagnose data.path=books/                 this machine, timed on a few real steps
        gptlab diagnose gpu=8gb model=gpt_medium         an estimate, if that card is not here
        gptlab diagnose data.path=books/ train.max_time=8h
        gptlab diagnose base=Qwen/Qwen3-0.6B gpu=t4      a fine-tune, from the model's config alone
        gptlab diagnose catalog=true gpu=rtx3060         what that card can fine-tune, and how fast
        gptlab diagnose table=true                       which presets fit which tiers
        gptlab diagnose model=gpt_small tune=true        find the fastest settings, for gpu=tuned

        measure=false   estimate the speed instead of timing it
        name            what to call the tuned file
        json=true       print the plan and the checks as JSON

defaults:
  - evaluate_defaults
  - command
  - _self_
  - gpu: auto
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  help:
    template: |
      Score a run: loss, perplexity, and bits per byte, which compares across tokenizers.

        gptlab evaluate run=outputs/a                       on its validation split
        gptlab evaluate run=outputs/a data.path=other.txt   on all of other data

        weights     auto for its result, or latest or best
        gpu=cpu     where to run
        json=true   print the scores as JSON

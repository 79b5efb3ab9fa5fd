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

        answers=true   of a fine-tune: also compare its answers with the expected ones and its base's
        to=FILE        write every row with its answer, as .csv, .xlsx, .jsonl or .parquet
        finetune.reward=check.py:score   the mean reward of its answers; also match, number or json
        base=MODEL     in place of run: any Hugging Face model, or an adapter
        weights        auto for its result, or latest or best
        gpu=cpu        where to run
        json=true      print the scores as JSON

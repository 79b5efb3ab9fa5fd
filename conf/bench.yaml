defaults:
  - bench_defaults
  - command
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  help:
    template: |
      Measure gptlab beside a plain PyTorch loop, each in a fresh process.

        gptlab bench                      time to a loss on tiny Shakespeare, on the CPU
        gptlab bench data.path=book.txt   the same on your own text
        gptlab bench suite=gpu            tokens/s, MFU and peak memory of gpt2 and gpt_medium
        gptlab bench suite=data           memory and speed of preparing and loading 50 and 500 MB
        gptlab bench suite=memory         the predictions of diagnose against real runs
        gptlab bench suite=faults         kill a run 100 times, and compare it with an unbroken one
        gptlab bench suite=checkpoint     how long a save holds training up
        gptlab bench suite=finetune       LoRA beside transformers' Trainer; takes base and data.path
        gptlab bench suite=generate       decoding beside transformers, and what int8 costs

        repeats=3   the median of three runs
        out         a new folder for the runs and bench.json
        json=true   print the results as JSON

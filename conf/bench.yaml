defaults:
  - bench_defaults
  - command
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  help:
    template: |
      Measure gptlab beside a baseline, each in a fresh process. Saves bench.json and bench.png.

        gptlab bench                      time to a loss on tiny Shakespeare, on the CPU
        gptlab bench data.path=book.txt   the same on your own text
        gptlab bench suite=ablation       from a naive loop to gptlab, one optimisation at a time

      Other suites:
        budget       bits per byte from the defaults, by text size and time limit
        batch        speed and memory against batch size, accumulation and precision
        peers        a plain loop, transformers' Trainer and litgpt
        overhead     Lightning's share of a step, and the time to --help
        recipe       the default rates, batch size and schedule against a sweep
        scaling      two devices against one
        gpu          tokens/s, MFU and peak memory of gpt2 and gpt_medium
        data         memory and speed of preparing and loading 50 and 500 MB
        memory       the predictions of diagnose against real runs
        faults       kill a run 100 times, and compare it with an unbroken one
        checkpoint   how long a save holds training up
        finetune     LoRA beside TRL and transformers' Trainer; takes base and data.path
        chat         LoRA on chat rows beside TRL and Unsloth; takes base and data.path
        host         operations and host time of a step and of a decoded token
        preference   DPO beside TRL; takes base and data.path
        grpo         training against a checker beside TRL; takes base
        export       the peak memory of exporting a fine-tune of 1.1B parameters
        generate     answers beside transformers and llama.cpp, and int8; takes base and prompts

      repeats=3 gives medians with their spread, out a new folder, and json=true prints JSON.

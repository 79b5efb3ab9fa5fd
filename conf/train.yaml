# Every key's default is in gptlab/config/schema.py; `--cfg job` prints them all.
defaults:
  - train_defaults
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
      Train a GPT.

        gptlab train data.path=book.txt train.max_time=20m
        gptlab train gpu=rtx4090 model=gpt_medium data.path=corpus.txt out=outputs/medium
        gptlab train -m gpu.batch_size=96,128,160,192 train.max_steps=50
        gptlab train resume=outputs/medium
        gptlab train job.yaml train.seed=1    keys from a file, such as a run's config.yaml

      Choose with group=name, or add your own files with --config-dir:

        gpu          auto, cpu, mps, 8gb, 12gb, 16gb, 24gb, h100, or a card such as rtx4090 or t4
        model        auto, gpt_nano, _micro, _mini, _small, _medium, _large, _xl, gpt2
        data         python, shakespeare, tinystories, fineweb_edu
        optim        muon, adamw, adamw8bit
        parallel     auto, ddp, fsdp, deepspeed
        experiment   smoke, quickstart, shakespeare_cpu, shakespeare_gpu, gpt2_124m

      Common keys (`--cfg job` prints them all):

        data.path  data.tokenizer           a file, folder or glob; char, byte, bpe or a Hub name
        train.max_steps .epochs .max_time   the length of the run; time as 90s, 20m or 8h
        train.batch_size  train.seq_len     sequences in a step; tokens in a sequence
        gpu.batch_size  gpu.compile         speed and memory, never what is learned
        resume  init                        a run to go on with; a run to take weights from
        out  json=true                      the run's folder; the summary as JSON

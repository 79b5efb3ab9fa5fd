defaults:
  - finetune_defaults
  - command
  - _self_
  - gpu: auto
  - optim: adamw
  - parallel: auto
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  help:
    template: |
      Adapt a Hugging Face model or a gptlab run to examples.

        gptlab finetune base=HuggingFaceTB/SmolLM2-135M data.path=chat.jsonl
        gptlab finetune base=my-model/ data.path=qa.csv finetune.method=qlora gpu=8gb
        gptlab finetune -m base=outputs/a data.path=qa.csv lora.rank=8,32
        gptlab finetune resume=outputs/b
        gptlab finetune job.yaml lora.rank=8     keys from a file, such as a run's config.yaml

        data.path             JSON Lines, JSON, CSV, Parquet, xlsx or ods; the usual layouts are detected
        finetune.prompt_field .answer_field .messages_field   for any other
        data.test_path        rows to score the result on, once, at the end
        finetune.template     auto, model, plain or a Jinja file
        finetune.system       the system prompt of rows that have none
        finetune.drop         fields to leave out on purpose, such as tools,reasoning
        finetune.memorize     true learns every answer by heart, held to the base
        finetune.method       lora, qlora or full
        finetune.reward       a checker to train against: match, number, json or check.py:score
        grpo.group_size .max_tokens .temperature .beta   the answers that are written for it
        finetune.teacher      a model, a run or a server's URL, to write the answers
        finetune.task=documents   learn to answer questions on the files in data.path
        dpo.loss .beta        for rows with chosen and rejected: sigmoid, ipo, simpo or orpo
        lora.rank .alpha .dropout .targets
        train.epochs .max_time .seq_len .patience   the length; the limit on an example; early stopping
        out  json=true        the run's folder; the summary as JSON

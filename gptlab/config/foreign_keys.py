"""What TRL, transformers, peft, Axolotl and Unsloth call gptlab's keys. These are refused, not translated."""

from collections.abc import Collection

# For each of gptlab's keys, with a value where the name alone would not do: the other tools' names for it.
_NAMES = {
    "base": "base_model model model_name model_name_or_path model_id pretrained_model_name_or_path",
    "out": "output_dir",
    "resume": "resume_from_checkpoint",
    "resume=auto": "auto_resume_from_checkpoints",
    "data.path": "dataset datasets train_dataset train_file data_files",
    "data.hub": "dataset_name",
    "data.hub_config": "dataset_config dataset_config_name",
    "data.hub_split": "dataset_train_split",
    "data.val_path": "eval_dataset test_datasets validation_file",
    "data.val_fraction": "val_set_size",
    "data.text_field": "dataset_text_field",
    "data.packing": "sample_packing group_by_length",
    "data.workers": "dataloader_num_workers",
    "data.pin_memory": "dataloader_pin_memory",
    "data.drop_last": "dataloader_drop_last",
    "finetune.method": "adapter use_peft",
    "finetune.method=qlora": "load_in_4bit load_in_8bit",
    "finetune.method=full": "full_finetuning",
    "finetune.task": "rl",
    "finetune.template": "chat_template chat_template_path",
    "finetune.system": "default_system_message",
    "finetune.new_tokens": "tokens special_tokens",
    "lora.rank": "lora_r lora_rank r",
    "lora.alpha": "lora_alpha",
    "lora.dropout": "lora_dropout",
    "lora.dora": "use_dora peft_use_dora",
    "lora.rslora": "use_rslora peft_use_rslora",
    "lora.targets": "lora_target_modules lora_target_linear target_modules",
    "finetune.reward": "reward_funcs",
    "grpo.group_size": "num_generations",
    "grpo.max_tokens": "max_completion_length",
    "dpo.loss": "loss_type",
    "dpo.beta": "rl_beta",
    "dpo.gamma": "simpo_gamma",
    "dpo.sft_weight": "rpo_alpha",
    "train.epochs": "num_train_epochs num_epochs",
    "train.seq_len": "max_seq_length max_seq_len max_length sequence_len block_size",
    "train.seed": "random_state",
    "train.clip": "max_grad_norm",
    "train.label_smoothing": "label_smoothing_factor",
    "train.log_every": "logging_steps",
    "train.val_every": "eval_steps eval_strategy evaluation_strategy",
    "train.val_every_epochs": "evals_per_epoch",
    "train.patience": "early_stopping_patience",
    "optim": "optimizer",
    "optim.lr": "learning_rate",
    "optim.embedding_lr": "embedding_learning_rate",
    "optim.schedule": "lr_scheduler lr_scheduler_type",
    "optim.warmup": "warmup_steps warmup_ratio",
    "optim.beta1": "adam_beta1",
    "optim.beta2": "adam_beta2",
    "gpu.batch_size": "per_device_train_batch_size per_device_eval_batch_size micro_batch_size",
    "gpu.accumulation": "gradient_accumulation_steps",
    "gpu.recompute": "gradient_checkpointing use_gradient_checkpointing",
    "gpu.precision": "bf16 fp16 dtype torch_dtype",
    "gpu.compile": "torch_compile",
    "parallel": "deepspeed fsdp",
    "checkpoint.every_steps": "save_steps save_strategy",
    "checkpoint.every_epochs": "saves_per_epoch",
    "checkpoint.keep": "save_total_limit",
    "loggers": "report_to wandb_project use_wandb use_mlflow use_tensorboard",
    "max_tokens": "max_new_tokens",
    "temperature": "do_sample",
    "stop": "stop_strings",
    "push": "hub_model_id push_to_hub",
    "quantize": "quantization_method",
}
_REMARKS = {
    "warmup_ratio": ", in steps",
    "evals_per_epoch": ", the epochs between validations",
    "saves_per_epoch": ", the epochs between checkpoints",
    "do_sample": ", where 0 is greedy",
    "load_in_8bit": ", which trains on 4 bits",
    **dict.fromkeys(
        _NAMES["loggers"].split(), ", as in loggers.NAME._target_=CLASS; TensorBoard is always on"
    ),
    **dict.fromkeys(
        ("per_device_train_batch_size", "micro_batch_size"), "; a step's size is train.batch_size"
    ),
}
_OUR_KEYS = {name: key for key, names in _NAMES.items() for name in names.split()}


def our_key_for(foreign_key: str, known: Collection[str]) -> str | None:
    """gptlab's key as a phrase, if it is among the `known`. The section of the foreign key is ignored."""
    name = foreign_key.rpartition(".")[2]
    key = _OUR_KEYS.get(name)
    if key is None or key.partition("=")[0] not in known:
        return None
    return key + _REMARKS.get(name, "")

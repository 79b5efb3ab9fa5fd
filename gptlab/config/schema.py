"""Every config key, with its type, default and meaning. Files in `conf/` override these defaults.

The two numbers after a key's meaning are its least and its greatest value.
"""

from contextlib import suppress
from dataclasses import dataclass
from json import loads
from typing import Any, Literal

from gptlab.config.options import Auto, auto, open_section, option

Precision = Literal["fp32", "bf16", "fp16"]
CompileMode = Literal["default", "reduce-overhead", "max-autotune"]
Method = Literal["lora", "qlora", "full"]
PairLoss = Literal["sigmoid", "ipo", "simpo", "orpo"]
Arch = Literal["modern", "gpt2"]
StrategyName = Literal["ddp", "fsdp", "deepspeed"]
SuiteName = Literal[
    "baseline", "ablation", "batch", "peers", "overhead", "recipe", "scaling", "gpu",
    "data", "memory", "faults", "checkpoint", "finetune", "generate", "budget", "preference", "export",
    "chat", "host", "grpo",
]  # fmt: skip
Which = Literal["auto", "latest", "best"]
ScheduleName = Literal["linear", "cosine", "constant"]

# The update rule for each optim.name. `optim.rules` fills them in, and a program may add its own there.
OPTIMIZERS: dict[str, Any] = dict.fromkeys(("muon", "adamw", "adamw8bit"))

LENGTH_KEYS = ("train.max_steps", "train.epochs", "train.max_time")
# These belong to one command, and not to the run that it trains.
COMMAND_KEYS = ("out", "resume", "trust", "json", "report", "train.profile")
# A resume may not change these, nor the model's shape or tokenizer: the saved weights, the optimizer's state
# or the order of the batches would not suit another value.
FIXED_KEYS = (
    *("base", "train.seq_len", "train.batch_size", "train.seed", "optim.name", "optim._target_"),
    *("finetune.task", "finetune.method", "finetune.template", "finetune.system", "finetune.memorize"),
    *("finetune.new_tokens", "lora.rank", "lora.alpha", "lora.targets", "lora.experts", "dpo.loss"),
    *("lora.dora", "lora.rslora"),
    *("grpo.max_tokens", "finetune.teacher", "finetune.teacher_model", "finetune.teacher_quantize"),
    *(f"distill.{key}" for key in ("max_tokens", "temperature", "draws", "reasoning", "top_k", "questions")),
)
# In these sections, a resume keeps what the run's first plan chose for `auto`.
HELD_SECTIONS = ("model", "train", "optim", "dpo", "grpo", "distill")

# The limits lie above any real use. They stop a typing mistake before it hangs or exhausts the machine.
MOST_SEQUENCES = 10**6
_STEPS, _TOKENS, _SEED, _WIDTH = 10**12, 10**15, 2**63 - 1, 2**17
_INTERVAL = (1e-9, 10**9)  # in minutes or epochs
_JSON = "Print one JSON object on stdout, and all else on stderr."
_RATE = {"above": 0, "at_most": 1e18}


@dataclass(frozen=True)
class CardConfig:
    name: str | None = option(None, "The card that this file is for; null in a file such as 8gb.")
    match: str | None = option(None, "A regular expression that finds the card in the driver's name for it.")
    tflops: float | None = option(None, "Dense 16-bit peak with fp32 accumulation, for MFU.", 0.001, 10**6)
    bandwidth: float | None = option(
        None, "The card's memory bandwidth in GB/s, for estimates of speed.", 1, 10**6
    )
    ceiling: float = option(0.6, "The share of tflops that matrix products reach in training.", 0.01, 1)
    memory_gb: float | None = option(None, "A Mac's usual memory, for plans made without it.", 1, 10**6)
    fp8: bool = option(False, "Whether the card has fp8, for plans that are made without it.")


@dataclass(frozen=True)
class GpuConfig:
    name: str = option("auto", "The name of this gpu config in messages.")
    device: Auto | Literal["cuda", "mps", "cpu"] = auto("The kind of device to train on.")
    precision: Auto | Precision | Literal["fp8"] = auto(
        "The precision of matrix products; weights stay in fp32."
    )
    batch_size: Auto | int = auto("Micro-batch size: exact if given, a ceiling in a gpu file.", 1, 2**16)
    accumulation: Auto | int = auto("Gradient accumulation: micro-batches in a step.", 1, MOST_SEQUENCES)
    compile: Auto | bool | CompileMode = auto("The mode of `torch.compile`; true means default.")
    cuda_graphs: Auto | bool = auto("Record a step's kernels once and replay them.")
    recompute: Auto | bool | float = auto("Gradient checkpointing, of all layers or a share of them.", 0, 1)
    offload: Auto | bool = auto("Keep the optimizer's state in host memory between steps.")
    offload_activations: Auto | bool = auto(
        "In a fine-tune, keep checkpointed layers' inputs in host memory."
    )
    mlp_tile: Auto | int = auto("In a fine-tune, the tokens that an MLP takes at a time; 0 is all.", 0, 2**24)
    memory_gb: float | None = option(None, "A cap on the plan's memory, in GiB.", above=0, at_most=10**6)
    fallback: bool = option(True, "False makes a missing GPU an error.")
    deterministic: bool = option(False, "Use repeatable kernels only.")
    card: CardConfig = CardConfig()


@dataclass(frozen=True)
class ModelConfig:
    arch: Arch = option("modern", "Qwen3's architecture, or GPT-2's.")
    n_layer: Auto | int = auto("Transformer blocks.", 1, 10**4)
    d_model: Auto | int = auto("Width.", 2, _WIDTH)
    n_head: Auto | int = auto("Attention heads; they must divide the width.", 1, 4096)
    n_kv_head: Auto | int = auto("Key and value heads; they must divide the heads.", 1, 4096)
    d_mlp: Auto | int = auto("Width inside the MLP.", 1, 2**20)
    qk_norm: Auto | bool = auto("Normalise queries and keys (modern only).")
    d_head: Auto | int = auto("Width of a head; auto is d_model / n_head.", 2, _WIDTH)
    tied: Auto | bool = auto("Use the embedding as the output layer too.")
    bigram_start: Auto | bool = auto("Initialise untied embeddings from the data's bigram counts.")
    norm_eps: float = option(1e-5, "The epsilon of the norm layers.", 1e-30, 1)
    rope_theta: float = option(10_000.0, "The base of the rotary wavelengths.", above=1, at_most=10**12)
    dropout: Auto | float = auto("Dropout on embeddings and residuals.", at_least=0, below=1)
    attention_dropout: Auto | float = auto("Dropout on attention weights.", at_least=0, below=1)
    token_noise: Auto | float = auto("The share of input tokens replaced at random.", at_least=0, below=1)
    quick_dropout: bool = option(True, "On a CPU, draw dropout's masks from fewer random numbers.")


@dataclass(frozen=True)
class DataConfig:
    name: str = option("python", "The name of this corpus in messages.")
    path: str | None = option(
        None, "Files, folders or globs, in place of the named corpus.", verbatim=True, takes_several=True
    )
    mix: str | None = option(
        None, "Several sources with weights, as in books/:3,code/:1.", verbatim=True, takes_several=True
    )
    url: str | None = option(None, "Where the named corpus is downloaded from.", verbatim=True)
    sha256: str | None = option(None, "The hash that the download must have.", verbatim=True)
    hub: str | None = option(None, "A Hugging Face data set to stream.", verbatim=True)
    hub_config: str | None = option(None, "The subset of data.hub.", verbatim=True)
    hub_split: str = option("train", "The split of data.hub.", verbatim=True)
    hub_revision: str | None = option(None, "The branch or commit of data.hub.", verbatim=True)
    format: Auto | Literal["text", "jsonl", "json", "csv"] = auto("How text files are read.")
    encoding: str = option(
        "auto", "The encoding of files with no byte order mark; auto is UTF-8.", verbatim=True
    )
    text_field: str = option(
        "auto", "The field with the text; title,body joins two.", verbatim=True, takes_several=True
    )
    separator: str | None = option(None, "What ends a document inside a plain text.", verbatim=True)
    skip_bad_rows: bool = option(False, "Skip and count broken rows, instead of stopping at the first.")
    val_path: str | None = option(
        None, "A file, folder or glob to validate on.", verbatim=True, takes_several=True
    )
    test_path: str | None = option(
        None, "Rows to score a fine-tune on once, at the end.", verbatim=True, takes_several=True
    )
    val_fraction: Auto | float = auto("The share of the tokens held out.", at_least=0, below=1)
    split_seed: int = option(0, "Seeds which documents are held out.", 0, _SEED)
    max_tokens: int | None = option(None, "Read no more than this many tokens.", 1, _TOKENS)
    tokenizer: str = option("auto", "auto, char, byte, bpe, or a Hugging Face name or folder.", verbatim=True)
    vocab_size: Auto | int = auto("The size of a bpe vocabulary.", 257, 2**22)
    mask_documents: bool = option(False, "Stop attention at document boundaries.")
    packing: bool = option(True, "In a fine-tune, pack examples end to end; false groups them by length.")
    share_prefix: Auto | bool = auto("In a fine-tune, compute a prefix that examples share only once.")
    preload: Auto | bool = auto("Hold all training tokens on the device, or in a fine-tune in RAM.")
    workers: Auto | int = auto("Loader processes.", 0, 512)
    persistent_workers: bool = option(True, "Keep the loader's processes alive between epochs.")
    prefetch: Auto | int = auto("Steps that each worker reads ahead.", 1, 10**4)
    pin_memory: Auto | bool = auto("Page-lock batches, so that copies to a GPU don't block.")
    drop_last: Auto | bool = auto("In a run counted in epochs, drop a last step that is not full.")


@dataclass(frozen=True)
class TrainingConfig:
    batch_size: Auto | int = auto("Global batch size, in sequences.", 1, MOST_SEQUENCES)
    seq_len: Auto | int = auto("Tokens in a sequence, and the model's context.", 2, 2**24)
    max_steps: int | None = option(None, "Stop after this many steps.", 1, _STEPS)
    epochs: float | None = option(None, "Stop after this many epochs.", *_INTERVAL)
    max_time: str | None = option(None, "Stop after this long, start-up included.", duration=True)
    end_early: bool = option(True, "With a time limit alone, end when more epochs would not help.")
    seed: int = option(0, "Seeds the weights, the data order and dropout.", 0, _SEED)
    clip: float = option(1.0, "The largest gradient norm; 0 turns clipping off.", 0, 10**12)
    label_smoothing: float = option(0.0, "Label smoothing, of the training loss only.", at_least=0, below=1)
    average: Auto | float = auto("Average the weights over about this share of the run; 0 for none.", 0, 1)
    sampled_softmax: Auto | float = auto("The share of the run that uses a sampled softmax.", 0, 1)
    log_every: Auto | int = auto("Steps between logged rows.", 1, _STEPS)
    val_every: Auto | int = auto("Steps between validations; 0 validates only at the end.", 0, _STEPS)
    val_every_minutes: float | None = option(None, "Minutes between validations.", *_INTERVAL)
    val_every_epochs: float | None = option(None, "Epochs between validations.", *_INTERVAL)
    val_tokens: Auto | int = auto("Tokens in each validation before the last.", 1, _TOKENS)
    last_val_tokens: Auto | int = auto("Tokens in the last validation; 0 for the whole split.", 0, _TOKENS)
    sample_tokens: Auto | int = auto("Length of the sample at each validation.", 0, 10**6)
    sample_prompt: str = option("", "The text that those samples continue.", verbatim=True)
    patience: int | None = option(None, "Early stopping: validations with no new best.", 1, 10**9)
    profile: bool = option(False, "Trace a few steady steps, and print the top operators.")


@dataclass(frozen=True)
class OptimConfig:
    name: str = option(
        "muon", "The optimizer. With muon, AdamW updates all but the matrices.", among=OPTIMIZERS
    )
    _target_: str | None = option(None, "A class such as torch.optim.SGD, in place of name.", verbatim=True)
    arguments: dict = open_section("That class's other arguments, given as in +optim.nesterov=true.")
    lr: Auto | float = auto("The peak learning rate of the matrices.", **_RATE)
    embedding_lr: Auto | float = auto("The peak learning rate of embeddings, gains and biases.", **_RATE)
    schedule: ScheduleName = option("linear", "How the learning rate falls after the warm-up.")
    warmup: Auto | int = auto("Steps of learning rate warm-up.", 0, _STEPS)
    decay_fraction: float = option(0.7, "The share of the run that linear decay takes.", above=0, at_most=1)
    weight_decay: Auto | float = auto("Weight decay of the matrices; decoupled in Muon and AdamW.", 0, 10**6)
    momentum: Auto | float = auto("The momentum of Muon, or of optim._target_.", at_least=0, below=1)
    quick_muon: Auto | bool = auto("Orthogonalise in three Newton-Schulz iterations, in place of five.")
    beta1: float = option(0.9, "The decay rate of AdamW's first moment.", at_least=0, below=1)
    beta2: float = option(0.99, "The decay rate of AdamW's second moment.", at_least=0, below=1)

    @property
    def rule_name(self) -> str:
        return self._target_ or self.name


@dataclass(frozen=True)
class CheckpointConfig:
    every_steps: int | None = option(None, "Steps between checkpoints.", 1, _STEPS)
    every_minutes: float | None = option(15.0, "Minutes between checkpoints.", *_INTERVAL)
    every_epochs: float | None = option(None, "Epochs between checkpoints.", *_INTERVAL)
    keep: int = option(2, "How many checkpoints to keep; the latest and the best always stay.", 0, 10**9)
    compress: bool = option(False, "Compress checkpoints with zstd.")
    upload: str | None = option(None, "An fsspec URL or a folder to copy checkpoints to.", verbatim=True)
    enabled: bool = option(True, "False saves no model at all, for measuring speed.")


@dataclass(frozen=True)
class ParallelConfig:
    name: Auto | StrategyName = auto("How the devices share the batch; auto is ddp if that fits.")
    devices: Auto | int = auto(
        "Devices on each machine; auto is one, or every GPU if another parallel key is set.", 1, 256
    )
    nodes: Auto | int = auto("Machines; auto takes the count from torchrun or SLURM.", 1, 10**5)
    tensor: int = option(1, "Tensor parallelism: devices that share each layer.", 1, 128)
    pipeline: int = option(1, "Pipeline parallelism: the number of stages.", 1, 128)
    zero_stage: Auto | int = auto(
        "DeepSpeed shards optimizer and gradients at 2, and weights too at 3.", 2, 3
    )


@dataclass(frozen=True)
class FinetuningConfig:
    task: str = option(
        "auto",
        "sft, dpo, kto, grpo, distill or documents; auto is distill with a teacher, grpo with a reward, and "
        "else follows the rows' fields.",
    )
    method: Method = option("lora", "Adapters, adapters on 4-bit weights, or all the weights.")
    prompt_field: str | None = option(
        None, "The field with the prompt; a,b joins two.", verbatim=True, takes_several=True
    )
    answer_field: str | None = option(
        None,
        "The field with the answer; a,b,c are learned as one JSON object.",
        verbatim=True,
        takes_several=True,
        can_sweep=False,
    )
    messages_field: str | None = option(None, "The field with a list of turns.", verbatim=True)
    rejected_field: str | None = option(None, "The field with a pair's worse answer.", verbatim=True)
    label_field: str | None = option(None, "The field that marks an answer as good or bad.", verbatim=True)
    drop: str | None = option(
        None, "Fields to leave out on purpose, such as tools,reasoning.", verbatim=True, takes_several=True
    )
    template: str = option("auto", "The chat template: auto, model, plain or a Jinja file.", verbatim=True)
    system: str | None = option(None, "The system prompt of the rows that have none.", verbatim=True)
    new_tokens: str | None = option(
        None, "Tokens to add and to train, as in <a>,<b>.", verbatim=True, takes_several=True
    )
    memorize: bool = option(False, "Learn every row's answer by heart, while limiting forgetting.")
    reward: str | None = option(
        None,
        "A checker to train against: match, number, json, or a function as in check.py:score; a,b adds two.",
        verbatim=True,
        takes_several=True,
        can_sweep=False,
    )
    reward_seconds: float = option(
        120.0, "The time limit of a reward function, for one step's answers.", above=0, at_most=10**6
    )
    teacher: str | None = option(
        None, "A model, a run or an OpenAI-compatible server's URL, to write the answers.", verbatim=True
    )
    teacher_model: str | None = option(None, "Which of that server's models is the teacher.", verbatim=True)
    teacher_quantize: bool = option(False, "Load the teacher in 4 bits.")

    @property
    def has_a_teacher(self) -> bool:
        """For documents, the base can be its own."""
        return bool(self.teacher) or self.task == "documents"


@dataclass(frozen=True)
class LoraConfig:
    rank: int = option(16, "The adapters' rank.", 1, 2**14)
    alpha: Auto | float = auto(
        "Adapters are scaled by alpha / rank; auto is twice the rank.", above=0, at_most=10**6
    )
    dropout: float = option(0.0, "Dropout on the adapters' inputs.", at_least=0, below=1)
    targets: str = option(
        "all",
        "The linear layers to adapt: all, or names such as q_proj,v_proj.",
        verbatim=True,
        takes_several=True,
    )
    experts: bool = option(True, "In a mixture of experts, targets=all includes the experts' matrices.")
    dora: bool = option(
        False, "Also train the length of each row of a matrix, apart from its direction (DoRA)."
    )
    rslora: bool = option(False, "Scale adapters by alpha over the square root of the rank (rsLoRA).")


@dataclass(frozen=True)
class DpoConfig:
    loss: PairLoss = option("sigmoid", "The loss on pairs; simpo and orpo need no reference.")
    beta: Auto | float = auto(
        "The scale of the rewards, in DPO and KTO; higher keeps the model nearer its base.",
        above=0,
        at_most=10**4,
    )
    gamma: float = option(0.5, "The margin that simpo asks for.", 0, 10**4)
    sft_weight: Auto | float = auto("The weight of an added SFT loss on the chosen answers.", 0, 10**4)
    bad_weight: Auto | float = auto(
        "In KTO, the weight of a bad answer against a good one.", above=0, at_most=10**6
    )


@dataclass(frozen=True)
class GrpoConfig:
    group_size: int = option(8, "The answers that are written to each prompt, and compared.", 2, 1024)
    max_tokens: Auto | int = auto("The most tokens in an answer; auto is 256.", 1, 10**6)
    temperature: float = option(1.0, "The temperature that answers are sampled at.", above=0, at_most=100)
    beta: float = option(0.0, "The weight of a KL term that holds the model to where it began.", 0, 10**4)
    parallel_answers: Auto | int = auto(
        "The answers that are written at a time, which sizes the KV cache.", 1, 2**16
    )


@dataclass(frozen=True)
class DistillConfig:
    max_tokens: int = option(
        512, "The most tokens in a teacher's answer; a longer one is left out.", 1, 10**6
    )
    temperature: Auto | float = auto("The teacher's; auto is 0, or 0.8 for several draws.", 0, 100)
    draws: Auto | int = auto("Answers that finetune.reward picks the best of; auto is 4.", 1, 1024)
    reasoning: bool = option(False, "Let the teacher reason before it answers, and learn that too.")
    top_k: int = option(
        20, "The teacher's likeliest tokens kept at each place; 0 for its text alone.", 0, 2**20
    )
    text_weight: Auto | float = auto("The share of the loss that is on the text, not the distribution.", 0, 1)
    questions: int = option(8, "About how many questions are wanted on each fact of the documents.", 1, 100)
    requests: int = option(8, "Requests that a server is sent at a time.", 1, 1024)
    request_seconds: float = option(300.0, "The time limit of one request.", above=0, at_most=10**6)


@dataclass(frozen=True)
class TrainConfig:
    base: str | None = option(None, "For finetune: a Hugging Face name or folder, or a run.", verbatim=True)
    finetune: FinetuningConfig = FinetuningConfig()
    lora: LoraConfig = LoraConfig()
    dpo: DpoConfig = DpoConfig()
    grpo: GrpoConfig = GrpoConfig()
    distill: DistillConfig = DistillConfig()
    gpu: GpuConfig = GpuConfig()
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    train: TrainingConfig = TrainingConfig()
    optim: OptimConfig = OptimConfig()
    parallel: ParallelConfig = ParallelConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    out: str | None = option(
        None, "A new folder for the run or sweep; null is outputs/DATE/TIME.", verbatim=True
    )
    resume: str | None = option(
        None, "A run's folder or URL; auto resumes out, or starts it.", verbatim=True, needs_trust=True
    )
    trust: bool = option(
        False, "Let a resumed run, or a job file that came with a run, import its code and upload."
    )
    init: str | None = option(None, "A run or a Hugging Face model to go on pretraining.", verbatim=True)
    weights: Which = auto("Which weights of the run in base or init; auto is its result.")
    callbacks: dict = open_section("Your Lightning callbacks, as in +callbacks.NAME._target_=module.Class.")
    loggers: dict = open_section("Your Lightning loggers, as in +loggers.NAME._target_=module.Class.")
    report: bool = option(True, "End with report.html and its plots.")
    json: bool = option(False, _JSON)


@dataclass(frozen=True)
class PrepareConfig(TrainConfig):
    dump: str | None = option(
        None, "A file to write all that is trained on to, as JSON Lines.", verbatim=True
    )


@dataclass(frozen=True)
class DiagnoseConfig(TrainConfig):
    measure: bool = option(True, "Time a few real steps, if the device is here; false estimates.")
    table: bool = option(False, "Also show which models fit which sizes of card; with base, the catalog.")
    catalog: bool = option(False, "Show which popular sizes this card can fine-tune, and how fast.")
    tune: bool = option(False, "Time batch sizes and compile modes, and save the fastest as a gpu file.")
    name: str = option("tuned", "The name of that file, for gpu=NAME.", verbatim=True)


@dataclass(frozen=True)
class GenerateConfig:
    run: str | None = option(None, "The folder of a trained run.", verbatim=True)
    base: str | None = option(
        None,
        "A Hugging Face name, model folder or adapter; with run, where its base has moved to.",
        verbatim=True,
    )
    weights: Which = auto("Which of the run's weights to load; auto is its result.")
    system: str | None = option(None, "The system prompt, in place of the template's own.", verbatim=True)
    prompt: str = option("", "The text to continue; empty starts a document.", verbatim=True)
    prompts: str | None = option(None, "A prompt on each line or row of a file; - for stdin.", verbatim=True)
    to: str | None = option(
        None,
        "A new .csv, .xlsx, .jsonl or .parquet file for data.path's rows with their answers.",
        verbatim=True,
    )
    chat: bool = option(False, "Keep a conversation, with a turn on each line of stdin.")
    raw: bool = option(False, "Do not wrap the prompt in a fine-tuned run's template.")
    max_tokens: int = option(200, "The most tokens to add.", 0, 10**9)
    temperature: Auto | float = auto(
        "Higher is more varied, and 0 is greedy; auto is 0 for labels, JSON or answers by heart, else 0.8.",
        0,
        10**6,
    )
    top_k: int | None = option(None, "Draw from this many likeliest tokens; 0 for all.", 0, 10**9)
    top_p: float = option(1.0, "Draw from the likeliest tokens that add up to this.", above=0, at_most=1)
    min_p: float = option(0.0, "Drop tokens below this share of the highest probability.", 0, 1)
    repetition_penalty: float = option(1.0, "Above 1, tokens in the context become less likely.", 0.001, 1000)
    stop: str = option("", "End at this text, or at any in a JSON list.", verbatim=True)
    seed: int | None = option(None, "Makes the text repeatable.", 0, _SEED)
    quantize: Literal["int8"] | None = option(None, "Hold the blocks' matrices in 8 bits.")
    merge: bool = option(False, "Merge a fine-tune's adapters even in 16 bits: faster, and less exact.")
    data: DataConfig = DataConfig()
    finetune: FinetuningConfig = FinetuningConfig()
    gpu: GpuConfig = GpuConfig()
    json: bool = option(False, _JSON)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        with suppress(ValueError):
            if isinstance(listed := loads(self.stop), list) and all(isinstance(item, str) for item in listed):
                return tuple(filter(None, listed))
        return (self.stop.replace("\\n", "\n"),) if self.stop else ()


_QUANTIZED = (
    *("int8", "f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_0", "q5_1", "q4_k_m", "q4_k_s"),
    *("q4_0", "q4_1", "iq4_nl", "iq4_xs", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k"),
)


@dataclass(frozen=True)
class ExportConfig:
    run: str | None = option(None, "The folder of a trained run.", verbatim=True)
    base: str | None = option(None, "Where a fine-tune's base is, if it has moved.", verbatim=True)
    to: str | None = option(None, "A new folder, or for gguf a new file.", verbatim=True)
    format: Literal["hf", "gguf", "ollama", "adapter", "gguf_adapter"] = option(
        "hf", "For transformers, llama.cpp or Ollama; or a LoRA adapter for peft or llama.cpp."
    )
    weights: Which = auto("Which of the run's weights to write; auto is its result.")
    quantize: str | None = option(
        None,
        "How to quantize: int8 for hf, or a GGUF type, where int8 is q8_0 and null is f16.",
        among=_QUANTIZED,
    )
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = auto(
        "The type of unquantized weights; auto is fp32 for hf, and fp16 in GGUF."
    )
    temperature: Auto | float = auto(
        "The temperature to serve with; auto is chosen as in generate.", 0, 10**6
    )
    check: bool = option(
        True, "Serve a GGUF file in llama.cpp and Ollama, if they are on PATH, and compare it with the run."
    )
    push: str | None = option(
        None, "Also upload it to the Hugging Face Hub, as USER/NAME.", verbatim=True, needs_trust=True
    )
    public: bool = option(False, "Let everyone see that upload.")
    prune: float = option(0.0, "The share of each MLP's channels to remove.", at_least=0, below=1)
    json: bool = option(False, _JSON)


@dataclass(frozen=True)
class EvaluateConfig:
    run: str | None = option(None, "The folder of a trained run.", verbatim=True)
    base: str | None = option(
        None,
        "A Hugging Face name, model folder or adapter; with run, where its base has moved to.",
        verbatim=True,
    )
    weights: Which = auto("Which of the run's weights to load; auto is its result.")
    answers: bool = option(False, "Also answer each question, and compare with the expected answer.")
    to: str | None = option(
        None, "A new .csv, .xlsx, .jsonl or .parquet file for every row with its answer.", verbatim=True
    )
    quantize: Literal["int8"] | None = option(None, "Hold the blocks' matrices in 8 bits.")
    data: DataConfig = DataConfig()
    finetune: FinetuningConfig = FinetuningConfig()
    grpo: GrpoConfig = GrpoConfig()
    trust: bool = option(False, "Let a run that came from elsewhere run its checker.")
    gpu: GpuConfig = GpuConfig()
    json: bool = option(False, _JSON)


@dataclass(frozen=True)
class ReportConfig:
    run: str | None = option(None, "The folder of a run or of a sweep.", verbatim=True)
    compare: str | None = option(
        None, "Other runs to compare it with, with commas between.", verbatim=True, takes_several=True
    )
    to: str | None = option(None, "A file in place of the folder's report.html.", verbatim=True)
    json: bool = option(False, _JSON)


@dataclass(frozen=True)
class RunsConfig:
    folder: str | None = option(None, "Where to look; null is outputs, or else this folder.", verbatim=True)
    json: bool = option(False, _JSON)


@dataclass(frozen=True)
class BenchDataConfig:
    path: str | None = option(None, "A text in place of the suite's usual one.", verbatim=True)
    large_path: str | None = option(None, "4 MB of prose or more, for suite=budget.", verbatim=True)
    megabytes: int = option(
        500, "The size of suite=data's larger corpus; the smaller is a tenth of it.", 10, 10**6
    )


@dataclass(frozen=True)
class BenchConfig:
    suite: SuiteName = option("baseline", "What to measure.")
    data: BenchDataConfig = BenchDataConfig()
    base: str = option(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "The model of finetune, preference, grpo, chat and generate, or random-tinyllama; for the first "
        "three, also random-qwen3.5; for chat and generate, random-qwen3-0.6b, -8b or random-qwen3.5-0.8b.",
        verbatim=True,
    )
    prompts: str | None = option(
        None, "A file of prompts for suite=generate, which takes the first 96.", verbatim=True
    )
    precision: Auto | Precision = auto("For finetune, preference, grpo and chat; auto is the device's best.")
    steps: int | None = option(
        None, "Timed steps. In suite=chat, null is an epoch, or 25 at 8B; in grpo, 2.", 2, _STEPS
    )
    only: Literal["gptlab", "TRL", "Unsloth"] | None = option(None, "One contestant of suite=chat.")
    unsloth_python: str | None = option(
        None, "A Python that has Unsloth, for suite=chat.", verbatim=True, needs_trust=True
    )
    kills: int = option(100, "How often suite=faults kills a run.", 1, 10**5)
    repeats: int = option(1, "Runs of each contestant; the median is reported.", 1, 1000)
    out: str | None = option(None, "A new folder for the results; null is outputs/DATE/TIME.", verbatim=True)
    json: bool = option(False, _JSON)

"""Write a run for other tools, whole or not at all, and check it before it gets its name."""

import logging
import shutil
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gptlab.config.schema import ExportConfig
from gptlab.data.chat import Chat
from gptlab.errors import GptlabError, UserError
from gptlab.exporting import agreement, hub, llama_cpp, ollama
from gptlab.exporting.gguf_families import NotCovered, context_for, lost_window
from gptlab.exporting.gguf_file import OWN_TYPES, write_gguf, write_gguf_adapter
from gptlab.files import user_path, write_text
from gptlab.hardware.builds import command
from gptlab.hardware.facts import return_freed_memory
from gptlab.hf.base import Base, library, pretrained
from gptlab.hf.layers import outline
from gptlab.hf.model import HFModel
from gptlab.hf.results import base_of, with_adapters, write_adapter
from gptlab.hf.saving import generation_config, narrowed, write_model
from gptlab.hf.streaming import Stock, StoredModel, Streamed, stored_file
from gptlab.inference.compression import measure, prune, quantize, run_samples, validation_samples
from gptlab.model.causal_lm import DTYPES
from gptlab.model.generation import TextModel
from gptlab.runs.checkpoints import StoredWeights
from gptlab.runs.folder import RunFolder
from gptlab.staging import staged
from gptlab.tasks import task_for
from gptlab.tasks.sft import ChatPrompter

log = logging.getLogger(__name__)

TOLERANCE = 1e-4  # on logits, as a share of the largest
_MOST_UNQUANTIZED_DIVERGENCE = 0.1  # nats a token; rounding to 16 bits gives under a hundredth of that
_CHECKED_TOKENS = 16
_A_BUG = "so nothing was written. Please report this."
_MODEL_FILE = "model.gguf"
_GGUF_TYPES = {"int8": "q8_0", "fp32": "f32", "fp16": "f16", "auto": "f16"}  # for the other formats' words
_VLLM_RANKS = (8, 16, 32, 64, 128, 256)


def export(run: RunFolder, config: ExportConfig) -> dict[str, Any]:
    job = _Export(run, config, _target(config))
    job.check_keys()
    return_freed_memory()
    if config.push:
        hub.check_push(config.push, public=config.public)
    try:
        job.write()
    except NotCovered as cause:
        if config.format == "gguf_adapter":
            raise UserError(
                f"gptlab cannot write this adapter as GGUF, since {cause}. Use format=adapter, and "
                "llama.cpp's convert_lora_to_gguf.py on that."
            ) from cause
        log.warning(
            "gptlab cannot write this model as GGUF, since %s. It is written for transformers instead, and "
            "llama.cpp's converter takes it from there.",
            cause,
        )
        job.write_for_converter()
    files = sorted(job.target.iterdir()) if job.target.is_dir() else [job.target]
    written = {"files": [path.name for path in files], "size_bytes": sum(p.stat().st_size for p in files)}
    if config.push and config.format == "adapter" and Path(job.base.place).is_dir():
        log.warning(
            "The adapter names its base by a folder here, so others cannot load it. format=hf merges it."
        )
    if config.push:
        job.report["url"] = hub.push(config.push, job.target, job.card, public=config.public)
    return {"to": str(job.target), "format": job.config.format, **written, **job.report}


@dataclass
class _Export:
    run: RunFolder
    config: ExportConfig
    target: Path
    report: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.record = self.run.record()
        self.plain = not self.record.base or self.record.base.plain
        self.name = self.target.resolve().name.removesuffix(".gguf")
        asked = self.config.quantize or self.config.dtype
        self.kind = _GGUF_TYPES.get(asked, asked)  # in a GGUF file

    def check_keys(self) -> None:
        config, settled = self.config, self.record.config
        if config.format.endswith("adapter"):
            if not task_for(settled).has_adapter(settled):
                raise UserError(f"{self.run.path} is no LoRA run, so it has no adapter. Use format=hf.")
            if config.prune or config.quantize or (config.format == "adapter" and config.dtype != "auto"):
                raise UserError(
                    "An adapter cannot be pruned, quantized or rounded. Use format=hf, which merges it."
                )
        if config.format == "hf" and config.quantize not in (None, "int8"):
            raise UserError(
                f"quantize={config.quantize} is a GGUF type. Use format=gguf or format=ollama; or for "
                "transformers quantize=int8 or dtype=bf16."
            )
        if config.quantize and config.dtype != "auto":
            raise UserError("quantize and dtype both say what the weights are stored as. Drop one.")
        if config.public and not config.push:
            raise UserError("public=true is for an upload. Name its place, as in push=USER/NAME.")
        if self.kind not in OWN_TYPES:
            llama_cpp.quantizer(self.kind)

    def write(self) -> None:
        form = self.config.format
        with staged(self.target, folder=not form.startswith("gguf"), label="export") as partial:
            if form == "hf":
                self._write_hf(partial)
            elif form == "adapter":
                write_adapter(self.run, self.config.weights, partial)
            elif form == "gguf_adapter":
                model = with_adapters(StoredModel(self.base), self.base, self.record.config, self.weights)
                write_gguf_adapter(partial, self.name, model.network, self.kind)
            else:
                self._write_gguf(partial / _MODEL_FILE if form == "ollama" else partial)
            self.report["commands"] = self._commands(self.target)
            if form == "ollama":
                self._write_modelfile(partial)
            if partial.is_dir():
                write_text(partial / hub.CARD, self.card)

    def write_for_converter(self) -> None:
        asked, folder = self.config.format, self.target.with_name(self.target.name.removesuffix(".gguf"))
        file = folder / _MODEL_FILE if asked == "ollama" else self.target
        first = file if self.kind in OWN_TYPES else file.with_suffix(".f16.gguf")
        kind = self.kind if first == file else "f16"
        commands = [
            command(
                "python", "llama.cpp/convert_hf_to_gguf.py", folder, "--outtype", kind, "--outfile", first
            )
        ]
        commands += [command("llama-quantize", first, file, self.kind)] * (first != file)
        self.report["commands"] = commands + self._commands(self.target)
        self.config, self.target = replace(self.config, format="hf", quantize=None), folder
        with staged(folder, folder=True, label="export") as partial:
            self._write_hf(partial)
            if asked == "ollama":
                self._write_modelfile(partial)
            write_text(partial / hub.CARD, self.card)

    # What is written

    @cached_property
    def weights(self) -> StoredWeights:
        return StoredWeights(self.run, self.config.weights)

    @cached_property
    def base(self) -> Base:
        return base_of(self.run)[0]

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.stock.tokenizer, "", self.record.base.date if self.record.base else None)

    @cached_property
    def context(self) -> int:
        whole = self.base.config if self.record.base else self.stock.model.network.config
        return context_for(whole.get_text_config(), int(self.record.config.train.seq_len))

    @cached_property
    def stock(self) -> Stock:
        """Pruned and quantized, if that was asked for, which takes the whole model in memory."""
        stock = task_for(self.record.config).as_stock(self.run, self.weights)
        int8 = self.config.format == "hf" and self.config.quantize == "int8"
        if not (self.config.prune or int8):
            return stock
        ids = self._some_ids(stock)
        expected, network = stock.run_logits(ids), stock.model.whole()
        _compare(stock.model.logits(ids), expected)
        model = TextModel(HFModel(network), ChatPrompter(Chat(stock.tokenizer, ""), plain=True))
        train, val = run_samples(self.run) if self.config.prune else ([], validation_samples(self.run))
        self.report["before"] = measure(model, val)
        if self.config.prune:
            prune(network, self.config.prune, train)
        if int8:
            recipe = library("transformers").TorchAoConfig(quantize(model.model))
            # transformers' quantizer knows how torchao's tensors go into safetensors.
            network.hf_quantizer = library("transformers.quantizers").AutoHfQuantizer.from_config(recipe)
            network.config.quantization_config = recipe
        self.report["after"] = measure(model, val)
        return stock._replace(run_logits=stock.model.logits)

    @cached_property
    def card(self) -> str:
        network = outline(self.base) if self.config.format.endswith("adapter") else self.stock.model.network
        commands = self._commands(
            Path("." if self.config.format == "ollama" else self.target.name), shared=True
        )
        return hub.model_card(self.run, self.name, network, self.config, commands)

    def _some_ids(self, stock: Stock) -> Tensor:
        size = (1, min(_CHECKED_TOKENS, int(self.record.config.train.seq_len)))
        return torch.randint(len(stock.tokenizer), size, generator=torch.Generator().manual_seed(0))

    def _write_hf(self, folder: Path) -> None:
        stock, dtype = self.stock, DTYPES["fp32" if self.config.dtype == "auto" else self.config.dtype]
        expected = stock.run_logits(ids := self._some_ids(stock))
        if self.config.quantize:
            stock.model.network.generation_config = generation_config(stock)
            for part in (stock.model.network, stock.tokenizer):
                part.save_pretrained(folder)
            reloaded = Streamed(
                pretrained("AutoModelForCausalLM", folder, dtype=dtype, device_map={"": "cpu"})
            )
        else:
            write_model(stock, folder, dtype)
            reloaded = StoredModel(Base(self.name, str(folder), pretrained("AutoConfig", folder))).streamed()
        # llama.cpp's converter reads it for some families, and transformers no longer saves it.
        if self.record.base and (vocabulary := stored_file(self.base, "tokenizer.model")):
            shutil.copyfile(vocabulary, folder / "tokenizer.model")
        text = stock.tokenizer.decode(ids[0])
        if pretrained("AutoTokenizer", folder)(text)["input_ids"] != stock.tokenizer(text)["input_ids"]:
            raise GptlabError(f"The exported tokenizer gives other ids than the run's, {_A_BUG}")
        actual = reloaded.logits(ids)
        self.report["logit_difference"] = float((actual - expected).abs().max())
        # So that rounding cannot hide a fault, each side of it is checked by itself.
        if dtype != torch.float32:
            _compare(stock.model.logits(ids), expected)
            expected = _rounded(stock.model, dtype).logits(ids)
        _compare(actual, expected)

    def _write_gguf(self, path: Path) -> None:
        model, own = self.stock.model, self.kind in OWN_TYPES
        first = path if own else path.with_name("unquantized.gguf")
        write_gguf(first, self.name, model, self.chat, self.kind if own else "f16", plain=self.plain)
        _compare(model.logits(ids := self._some_ids(self.stock)), self.stock.run_logits(ids))
        if not own:
            log.info("Quantizing to %s", self.kind)
            llama_cpp.quantize(first, path, self.kind)
            first.unlink()
        if window := lost_window(model.network.config.get_text_config()):
            log.warning(
                "llama.cpp has no sliding window for this family, so answers differ past %d tokens.", window
            )
        self.report["quantize"] = self.kind
        if not self.config.check:
            return
        if not llama_cpp.find("llama-server"):
            log.warning("The file was not run, since llama.cpp is not on PATH. %s.", llama_cpp.HOW_TO_GET)
            return
        try:
            train, val = run_samples(self.run)
        except UserError as error:
            log.warning("The answers are compared on general prompts, for want of the run's data. %s", error)
            train = val = []
        samples = [*val, *train]  # a small run holds out only one or two
        found = agreement.compare(path, model, self.chat, samples, self.context, plain=self.plain)
        if self.kind in ("f32", "f16") and found.get("kl_divergence", 0) > _MOST_UNQUANTIZED_DIVERGENCE:
            raise GptlabError(
                f"In llama.cpp the model is not the run's: they diverge by {found['kl_divergence']:.2f} "
                "nats a token. So nothing was written. Try quantize=bf16 or a newer llama.cpp, or accept "
                "that with check=false."
            )
        self.report["check"] = found

    def _write_modelfile(self, folder: Path) -> None:
        write_text(
            folder / "Modelfile", ollama.modelfile(_MODEL_FILE, self.chat, self.context, plain=self.plain)
        )

    def _commands(self, place: Path, *, shared: bool = False) -> list[str]:
        """That serve it to an OpenAI client. Those that are `shared` name nothing else on this machine."""
        form, name = self.config.format, ollama.model_name(self.name)
        if form == "ollama":
            return [
                command("ollama", "create", name, "-f", place / "Modelfile"),
                command("ollama", "run", name),
            ]
        if form == "hf":
            return [command("vllm", "serve", place)]
        if form == "adapter":
            rank = next(
                (own for own in _VLLM_RANKS if own >= self.record.config.lora.rank),
                self.record.config.lora.rank,
            )
            adapter = ("--enable-lora", "--lora-modules", f"{name}={place}", "--max-lora-rank", rank)
            return [command("vllm", "serve", self.base.place, *adapter, "--tokenizer", place)]
        if form == "gguf":
            return [command("llama-server", "-m", place, "-c", self.context, "--jinja")]
        template = ("--chat-template-file", self.run.tokenizer / "chat_template.jinja") * (
            not (shared or self.plain)
        )
        return [
            command(
                "llama-server", "-m", "BASE.gguf", "--lora", place, "-c", self.context, "--jinja", *template
            )
        ]


def _rounded(model: Streamed, dtype: torch.dtype) -> Streamed:
    rounded = Streamed(model.network)
    for parameter in model.network.parameters():
        source = model.sources.get(parameter, parameter.data.detach)
        rounded.sources[parameter] = lambda source=source: narrowed(source(), dtype)  # type: ignore[misc]
    return rounded


def _compare(actual: Tensor, expected: Tensor) -> None:
    difference = float((actual - expected).abs().max())
    if not difference <= TOLERANCE * max(1.0, float(expected.abs().max())):
        raise GptlabError(f"The export's logits differ from the run's by {difference:.2g}, {_A_BUG}")


def _target(config: ExportConfig) -> Path:
    if not config.to:
        raise UserError("No destination is named. Give to=, as in to=my-model.")
    path = user_path(config.to)
    if config.format.startswith("gguf") and path.suffix != ".gguf":
        name = _MODEL_FILE if config.format == "gguf" else "adapter.gguf"
        path = path / name if path.is_dir() else path.with_name(f"{path.name}.gguf")
    return path

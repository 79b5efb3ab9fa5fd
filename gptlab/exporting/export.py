"""Export a run: write it in a staging folder, check it, and only then move it into place."""

import logging
import shutil
import textwrap
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gptlab.config.schema import ExportConfig
from gptlab.data.chat.tokenizer import Chat
from gptlab.datasets.examples import ChatPrompter
from gptlab.engine.causal_lm import DTYPES
from gptlab.engine.generation import TextModel
from gptlab.errors import GptlabError, UserError, printable
from gptlab.exporting import commands, hub, llama_cpp, programs
from gptlab.exporting.agreement import Check
from gptlab.exporting.card import CARD, model_card
from gptlab.exporting.families.family import Family, NotCovered
from gptlab.exporting.gguf_families import context_for, listed_family, lost_window
from gptlab.exporting.gguf_file import DIRECT_TYPES, write_gguf, write_gguf_adapter
from gptlab.exporting.modelfile import MODELFILE, modelfile
from gptlab.exporting.settings_files import TEMPLATE_FILE, name_base, write_settings
from gptlab.exporting.shipped import Shipped
from gptlab.extras import library
from gptlab.files import user_path, write_text
from gptlab.hardware.facts import return_freed_memory
from gptlab.hf.base import Base, pretrained
from gptlab.hf.layers import outline
from gptlab.hf.model import HFModel
from gptlab.hf.results import base_of, with_adapters, write_adapter
from gptlab.hf.saving import downcast, generation_config, write_model
from gptlab.hf.streaming import Stock, StoredModel, Streamed
from gptlab.inference.compression import measure, prune, quantize, run_samples, validation_samples
from gptlab.inference.temperature import run_temperature
from gptlab.model_sources import source_for
from gptlab.model_sources.source import StockInfo
from gptlab.runs.folder import RunFolder
from gptlab.runs.loading import StoredWeights
from gptlab.staging import staged

log = logging.getLogger(__name__)

TOLERANCE = 1e-4  # between two sets of logits, as a share of the largest logit
_CHECKED_TOKENS = 16
_A_BUG = "so nothing was written. Please report this."
_MODEL_FILE = "model.gguf"
# GGUF's names for the values of `quantize` and `dtype` that it spells differently.
_GGUF_TYPES = {"int8": "q8_0", "fp32": "f32", "fp16": "f16", "auto": "f16"}


def export(run: RunFolder, config: ExportConfig) -> dict[str, Any]:
    job = _Export(run, config, _target(config))
    job.check_keys()
    return_freed_memory()
    if config.push and hub.check_push(config.push, public=config.public):
        for prompt in job.shipped.system_prompts:  # before the work, while there is time to stop
            log.warning(
                "The upload is public, and its chat template holds the system prompt of the training "
                "examples. Press Ctrl-C if this is not for everyone:\n%s",
                textwrap.indent(printable(prompt), "  | "),
            )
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
    if config.format == "adapter" and not job.info.hub_base:
        log.warning(
            "The base is a folder on this machine, so the adapter does not name it. Give it when you load "
            "the adapter, as its README.md shows. format=hf needs no base."
        )
    files = job.files()
    if config.push:
        job.report["url"] = hub.push(config.push, job.target, files, job.card, public=config.public)
    return {
        "to": str(job.target),
        "format": job.config.format,
        "files": [path.name for path in files],
        "size_bytes": sum(path.stat().st_size for path in files),
        "temperature": job.shipped.temperature,
        "system_prompts": job.shipped.system_prompts,
        **job.report,
    }


@dataclass
class _Export:
    run: RunFolder
    config: ExportConfig
    target: Path
    report: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.record = self.run.record()
        self.source = source_for(self.record.config)
        self.name = self.target.resolve().name.removesuffix(".gguf")
        asked = self.config.quantize or self.config.dtype
        self.gguf_type = _GGUF_TYPES.get(asked, asked)

    def check_keys(self) -> None:
        config = self.config
        if config.format.endswith("adapter"):
            if not self.source.has_adapter:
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
        if self.gguf_type not in DIRECT_TYPES:
            llama_cpp.quantizer(self.gguf_type)  # raises if it is not installed

    def write(self) -> None:
        export_format = self.config.format
        with ExitStack() as stack:
            # The base's GGUF file holds the base's template, so the run's goes beside the adapter.
            if export_format == "gguf_adapter":
                template = stack.enter_context(staged(self.target.with_suffix(".jinja"), label="export"))
                write_text(template, self.shipped.gguf_template)
            partial = stack.enter_context(
                staged(self.target, folder=not export_format.startswith("gguf"), label="export")
            )
            if export_format == "hf":
                self._write_hf(partial)
            elif export_format == "adapter":
                write_adapter(self.run, self.config.weights, partial)
                write_settings(partial, self.shipped)
                name_base(partial, self.base)
            elif export_format == "gguf_adapter":
                self._write_gguf_adapter(partial)
            elif export_format == "ollama":
                self._write_modelfile(partial)
                self._write_gguf(partial / _MODEL_FILE)
            else:
                self._write_gguf(partial)
            self.report["commands"] = self._commands(self.target)
            if partial.is_dir():
                write_text(partial / CARD, self.card)

    def write_for_converter(self) -> None:
        """Write `format=hf` in place of GGUF, and report the commands that convert it."""
        for_ollama = self.config.format == "ollama"
        folder = self.target.with_name(self.target.name.removesuffix(".gguf"))
        gguf_file = folder / _MODEL_FILE if for_ollama else self.target
        self.report["commands"] = [
            *commands.for_converter(folder, gguf_file, self.gguf_type),
            *self._commands(self.target, file_has_sampling=False),
        ]
        self.config, self.target = replace(self.config, format="hf", quantize=None), folder
        with staged(folder, folder=True, label="export") as partial:
            self._write_hf(partial)
            write_text(partial / TEMPLATE_FILE, self.shipped.gguf_template)  # the converter copies it
            if for_ollama:
                self._write_modelfile(partial)
            write_text(partial / CARD, self.card)

    def files(self) -> list[Path]:
        if self.config.format == "gguf_adapter":
            return [self.target, self.target.with_suffix(".jinja")]
        return sorted(self.target.iterdir()) if self.target.is_dir() else [self.target]

    # What is written

    @cached_property
    def weights(self) -> StoredWeights:
        return StoredWeights(self.run, self.config.weights)

    @cached_property
    def base(self) -> Base:
        """The model that an adapter belongs to. Only the adapter formats need it."""
        return base_of(self.run)[0]

    @cached_property
    def info(self) -> StockInfo:
        return self.source.stock_info(self.run, self.weights)

    @cached_property
    def shipped(self) -> Shipped:
        asked = self.config.temperature
        temperature = run_temperature(self.run) if asked == "auto" else asked
        return Shipped(self.info.chat, self.info.plain, temperature)

    @cached_property
    def context(self) -> int:
        return context_for(self.info.config.get_text_config(), int(self.record.config.train.seq_len))

    @cached_property
    def family(self) -> Family | None:
        return listed_family(self.info.config.get_text_config())

    @cached_property
    def stock(self) -> Stock:
        """The model to write. Pruning or quantizing it loads all of its weights into memory."""
        stock = self.source.as_stock(self.run, self.weights)
        int8 = self.config.format == "hf" and self.config.quantize == "int8"
        if not (self.config.prune or int8):
            return stock
        ids = self._random_ids(stock)
        expected, network = stock.run_logits(ids), stock.model.whole()
        _check_logits(stock.model.logits(ids), expected)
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
        serving = self._commands(Path("." if self.config.format == "ollama" else self.target.name))
        return model_card(
            self.run, self.name, network, self.config, self.shipped, serving, self.info.hub_base
        )

    def _random_ids(self, stock: Stock) -> Tensor:
        size = (1, min(_CHECKED_TOKENS, int(self.record.config.train.seq_len)))
        return torch.randint(len(stock.tokenizer), size, generator=torch.Generator().manual_seed(0))

    def _write_hf(self, folder: Path) -> None:
        stock, dtype = self.stock, DTYPES["fp32" if self.config.dtype == "auto" else self.config.dtype]
        ids = self._random_ids(stock)
        expected = stock.run_logits(ids)
        if self.config.quantize:
            stock.model.network.generation_config = generation_config(stock)
            for part in (stock.model.network, stock.tokenizer):
                part.save_pretrained(folder)
            write_settings(folder, self.shipped)
            reloaded = Streamed(
                pretrained("AutoModelForCausalLM", folder, dtype=dtype, device_map={"": "cpu"})
            )
        else:
            write_model(stock, folder, dtype)
            write_settings(folder, self.shipped)
            reloaded = StoredModel(Base(self.name, str(folder), pretrained("AutoConfig", folder))).streamed()
        # llama.cpp's converter needs this file for some families, and transformers does not save it.
        if vocabulary := self.source.sentencepiece_file(self.run):
            shutil.copyfile(vocabulary, folder / "tokenizer.model")
        text = stock.tokenizer.decode(ids[0])
        if pretrained("AutoTokenizer", folder)(text)["input_ids"] != stock.tokenizer(text)["input_ids"]:
            raise GptlabError(f"The exported tokenizer gives other ids than the run's, {_A_BUG}")
        actual = reloaded.logits(ids)
        self.report["logit_difference"] = float((actual - expected).abs().max())
        # A tolerance wide enough for 16 bits could hide a fault. So compare the fp32 model with the run,
        # and then the reloaded file with the rounded model.
        if dtype != torch.float32:
            _check_logits(stock.model.logits(ids), expected)
            expected = _rounded(stock.model, dtype).logits(ids)
        _check_logits(actual, expected)

    def _write_gguf(self, path: Path) -> None:
        model, is_direct = self.stock.model, self.gguf_type in DIRECT_TYPES
        written = path if is_direct else path.with_name("unquantized.gguf")
        write_gguf(written, self.name, model, self.shipped, self.gguf_type if is_direct else "f16")
        assert self.family
        ids = self._random_ids(self.stock)
        _check_logits(model.logits(ids), self.stock.run_logits(ids))
        if not is_direct:
            log.info("Quantizing to %s", self.gguf_type)
            llama_cpp.quantize(written, path, self.gguf_type, self.family.llama_cpp_from)
            written.unlink()
        window = lost_window(model.network.config.get_text_config())
        if window and window < self.context:
            log.warning(
                "llama.cpp has no sliding window for this family, so answers differ past %d tokens.", window
            )
        self.report["quantize"] = self.gguf_type
        if self.config.check:
            self._check_in_servers(path)
        if self.config.format == "ollama":
            program, release = "Ollama", self.family.ollama_from
            has_run = "ollama" in self.report.get("check", {})
        else:
            program, release, has_run = "llama.cpp", self.family.llama_cpp_from, "check" in self.report
        if release and not has_run:
            log.info("This family needs %s %s or later.", program, release)

    def _write_gguf_adapter(self, path: Path) -> None:
        if self.record.config.finetune.method == "qlora":
            log.warning(
                "This adapter was fitted to the base in NF4, which no GGUF file holds, so some "
                "answers may differ from the run's. format=gguf gives the run itself."
            )
        model = with_adapters(StoredModel(self.base), self.base, self.record.config, self.weights)
        write_gguf_adapter(path, self.name, model.network, self.gguf_type)

    def _check_in_servers(self, path: Path) -> None:
        has_llama_cpp = programs.find("llama-server")
        has_ollama = self.config.format == "ollama" and programs.find("ollama")
        if not (has_llama_cpp or has_ollama):
            log.warning("The file was not run, since llama.cpp is not on PATH. %s.", llama_cpp.HOW_TO_GET)
            return
        try:
            train, val = run_samples(self.run)
        except UserError as error:
            log.warning("The answers are compared on general prompts, without the run's data. %s", error)
            train = val = []
        samples = [*val, *train]  # a small run holds out only one or two
        check = Check(path, self.stock.model, self.shipped, samples, self.context)
        results = {}
        if has_llama_cpp:
            results = check.in_llama_cpp(quantized=self.gguf_type not in ("f32", "f16"))
        # Ollama's store goes in the staging folder, which the next export clears if this one is killed.
        if has_ollama and (in_ollama := check.in_ollama(path.with_name(MODELFILE), path.parent.parent)):
            results["ollama"] = in_ollama
        self.report["check"] = results

    def _write_modelfile(self, folder: Path) -> None:
        arch = self.family.arch if self.family else None
        write_text(folder / MODELFILE, modelfile(_MODEL_FILE, self.shipped, self.context, arch))

    def _commands(self, path: Path, *, file_has_sampling: bool = True) -> list[str]:
        """The commands that serve the export, if it is at `path`."""
        temperature = self.shipped.temperature
        match self.config.format:
            case "ollama":
                return commands.for_ollama(path, self.name)
            case "gguf":
                return commands.for_gguf(path, self.context, None if file_has_sampling else temperature)
            case "gguf_adapter":
                return commands.for_gguf_adapter(path, self.context, temperature)
            case "hf":
                return commands.for_hf(path, temperature)
            case "adapter":
                return commands.for_adapter(path, self.name, self.base, self.record.config, temperature)


def _rounded(model: Streamed, dtype: torch.dtype) -> Streamed:
    rounded = Streamed(model.network)
    for parameter in model.network.parameters():
        source = model.sources.get(parameter, parameter.data.detach)
        rounded.sources[parameter] = lambda source=source: downcast(source(), dtype)  # type: ignore[misc]
    return rounded


def _check_logits(actual: Tensor, expected: Tensor) -> None:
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

"""Serve a GGUF file as the user will, and compare its prompts, tokens and answers with the run's.

The check has two steps. First llama.cpp decodes greedy answers a token at a time, and the run's model scores
those tokens. Then each server's chat endpoint gets the same questions, and must reply with the same text.
"""

import logging
import math
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from gptlab.data.chat.conversations import END_THINK, THINK, Turn
from gptlab.data.examples.general import MEASURED
from gptlab.data.examples.store import Tokens, common_length
from gptlab.errors import GptlabError, one_line
from gptlab.exporting import llama_cpp, ollama
from gptlab.exporting.frame import shared_start
from gptlab.exporting.gguf_families import family_of, lost_window
from gptlab.exporting.probes import Probe, Reply, encodable, probes_from, servable, text_of
from gptlab.exporting.programs import ProgramFailed, try_newer
from gptlab.exporting.scoring import Answer, score_answers
from gptlab.exporting.shipped import Shipped
from gptlab.hf.streaming import Streamed
from gptlab.units import format_number

log = logging.getLogger(__name__)

_FEWEST_PROBES = 4
_MOST_TEXTS = 64  # on which the tokenizers are compared
_ANSWER_TOKENS = 48
_CALL_TOKENS = 128  # for an answer that may call a tool
_WORK_BUDGET = 1e13  # parameters times tokens: a minute or two on a laptop
_TOP_TOKENS = 20  # whose log-probabilities llama.cpp reports at each position
_ANSWERING_SECONDS = 45
_NEAR_TIE = 1.0  # in nats. Two servers, or two batch sizes, may round such a choice differently
_MOST_UNQUANTIZED_DIVERGENCE = 0.1  # nats a token; rounding to 16 bits gives under a hundredth of that
_PROSE_AND_CODE = (
    "It's 2024, and the naïve café sells 1,250 rolls.\n\n"
    "def area(side):\n    if side:\n        return side**2\n\treturn 0"
)


@dataclass
class Check:
    """Call `in_llama_cpp` first if llama.cpp is installed, since `in_ollama` reuses its answers."""

    path: Path
    model: Streamed
    shipped: Shipped
    samples: Sequence[Tokens]
    context: int
    _answers: list[Answer] = field(default_factory=list)
    _matches_run: list[bool] = field(default_factory=list)  # for each answer

    def __post_init__(self) -> None:
        self._chat, network = self.shipped.chat, self.model.network
        family = family_of(network.config.get_text_config())
        self._try_newer = {
            "llama-server": try_newer("llama.cpp", family.llama_cpp_from),
            "Ollama": try_newer("Ollama", family.ollama_from),
        }
        # Past a sliding window that llama.cpp lacks, its answers are expected to differ.
        window = lost_window(network.config.get_text_config())
        self._exact_context = min(self.context, window or self.context)
        answer_tokens = min(_ANSWER_TOKENS, self._exact_context // 2)
        probes = probes_from(self.shipped, self.samples, self._exact_context - answer_tokens - 1)
        longest = max((len(probe.ids) for probe in probes), default=0) + answer_tokens
        work_per_probe = longest * sum(parameter.numel() for parameter in network.parameters())
        self._probes = probes[: max(_FEWEST_PROBES, int(_WORK_BUDGET / work_per_probe))]
        if not probes:
            log.warning("The template leaves no room for a question, so the file's answers are not checked.")
        elif self.path.stat().st_size > 0.8 * psutil.virtual_memory().available:
            log.warning("The file is larger than the free memory, so its answers are not checked.")
            self._probes = []

    def in_llama_cpp(self, *, quantized: bool) -> dict[str, Any]:
        log.info("Checking the file in llama.cpp")
        options = [*llama_cpp.server_options(self.context), "--threads", str(torch.get_num_threads())]
        with self._failures_of("llama-server"), llama_cpp.serving(self.path, *options) as server:
            report: dict[str, Any] = {"texts": self._compare_tokens(server)}
            for probe in (*self._general_probes(), *self._probes):
                prompt = server.ask("/apply-template", **probe.request)["prompt"]
                if server.tokens(prompt, start=True) != probe.ids and not probe.tools:
                    raise self._prompt_mismatch("llama-server", prompt, probe)
            replies_agree, deadline = [], time.monotonic() + _ANSWERING_SECONDS
            for probe in self._probes:
                if len(self._answers) < _FEWEST_PROBES or time.monotonic() < deadline:
                    answer = self._greedy_answer(server, probe)
                    self._answers.append(answer)
                    replies_agree.append(self._llama_server_agrees(server, answer))
        if not self._answers:
            return report
        scores = score_answers(self.model, self._answers)
        self._matches_run = [bool(score.is_first_choice.all()) for score in scores]
        divergence = float(np.mean([nats for score in scores for nats in score.divergences]))
        if not quantized and divergence > _MOST_UNQUANTIZED_DIVERGENCE:
            raise _not_written(
                f"In llama.cpp the model is not the run's: they diverge by {divergence:.2f} nats a token",
                f"{self._try_newer['llama-server']}, or quantize=bf16",
            )
        return report | {
            "answers": len(scores),
            "same_answers": sum(map(all, zip(self._matches_run, replies_agree, strict=True))),
            "same_token_share": float(torch.cat([score.is_first_choice for score in scores]).float().mean()),
            "kl_divergence": divergence,
        }

    def in_ollama(self, modelfile: Path, scratch: Path) -> dict[str, Any] | None:
        """Ollama keeps its copy of the model under `scratch`. Returns None if the check cannot run."""
        if not self._probes:
            return None
        if shutil.disk_usage(scratch).free < 2.1 * self.path.stat().st_size:
            log.warning("Ollama was not tried, since the disk has no room for its copy of the file.")
            return None
        log.info("Checking the Modelfile in a private Ollama")
        with self._failures_of("Ollama"), ollama.serving(scratch) as server:
            version = server.ask("/api/version")["version"]
            server.create("check", modelfile)
            for probe in self._general_probes():
                self._compare_ollamas_prompt(server, probe)
            if not self._answers:
                return {"version": version, **self._score_ollamas_answers(server)}
            agree = [self._ollama_agrees(server, answer) for answer in self._answers]
        if tokenized_differently := agree.count(None):
            log.warning(
                "Ollama %s gives %s other tokens than training did. Before 0.30 it splits text in its own "
                "way for this family, and it leaves out the parts of a tool's schema that it does not know. "
                "llama-server does neither.",
                version,
                format_number(tokenized_differently, "prompt"),
            )
        same = sum(map(all, zip(self._matches_run, agree, strict=True)))
        return {"version": version, "answers": len(agree), "same_answers": same}

    @contextmanager
    def _failures_of(self, program: str) -> Iterator[None]:
        try:
            yield
        except (ProgramFailed, OSError, LookupError) as error:
            cause = f"{program} failed on the file: {one_line(error)}"
            raise _not_written(cause, self._try_newer[program]) from error

    # Prompts and tokens

    def _general_probes(self) -> list[Probe]:
        """A question alone, and a chat of three turns with and without a system prompt."""
        first, second, third, fourth = (encodable(self._chat, text).strip() or "a" for text in MEASURED[:4])
        chat = [Turn("user", first), Turn("assistant", second), Turn("user", third)]
        chats = [chat[:1]] if self.shipped.plain else [chat[:1], chat, [Turn("system", fourth), *chat]]
        return [Probe.of(self.shipped, turns) for turns in chats]

    def _compare_tokens(self, server: llama_cpp.Server) -> int:
        """Raise unless llama.cpp tokenizes as the run does. Returns the number of texts compared."""
        chat, samples = self._chat, self.samples[:_MOST_TEXTS]
        texts = [chat.tokenizer.decode(sample.ids, skip_special_tokens=True) for sample in samples]
        texts = list(filter(None, (encodable(chat, text).strip() for text in (*texts, _PROSE_AND_CODE))))
        earlier = self._general_probes()[-1].turns[:-1]
        for probe in (Probe.of(self.shipped, [*earlier, Turn("user", text)]) for text in texts):
            served_ids = server.tokens(probe.text, start=self.shipped.plain)
            if served_ids != probe.ids:
                shared = common_length(np.array(probe.ids), np.array(served_ids))
                trained = chat.tokenizer.convert_ids_to_tokens(probe.ids[shared : shared + 4])
                served = chat.tokenizer.convert_ids_to_tokens(served_ids[shared : shared + 4])
                raise _not_written(
                    f"llama.cpp's tokenizer differs from the run's: it gives {served} where training had "
                    f"{trained}",
                    f"{self._try_newer['llama-server']}, or format=hf",
                )
        return len(texts)

    def _compare_ollamas_prompt(self, server: ollama.Server, probe: Probe) -> None:
        if len(probe.ids) >= self.context:  # Ollama would drop the first turns
            return
        reply = self._ask_ollama(server, probe, 1, _debug_render_only=True)
        prompt = reply.get("_debug_info", {}).get("rendered_template")  # an old Ollama answers instead
        if prompt is not None and probe.text not in (prompt, self.shipped.start_token + prompt):
            raise self._prompt_mismatch("Ollama", prompt, probe)

    def _prompt_mismatch(self, program: str, prompt: str, probe: Probe) -> GptlabError:
        start = self.shipped.start_token
        served, trained = prompt.removeprefix(start), probe.text.removeprefix(start)
        offset = max(0, len(shared_start(served, trained)) - 10)
        served, trained = served[offset : offset + 60], trained[offset : offset + 60]
        return _not_written(
            f"{program} prompts the model with {served!r} where training had {trained!r}",
            f"{self._try_newer[program]}, or format=hf",
        )

    # Answers

    def _most_tokens(self, probe: Probe) -> int:
        return min(_CALL_TOKENS if probe.tools else _ANSWER_TOKENS, self._exact_context - len(probe.ids) - 1)

    def _greedy_answer(self, server: llama_cpp.Server, probe: Probe) -> Answer:
        answer = Answer(probe, [], [])
        while len(answer.tokens) < self._most_tokens(probe) and not self._has_ended(answer.tokens):
            top_logprobs = server.likeliest(probe.ids + answer.tokens, _TOP_TOKENS, self._chat.stop_id)
            answer.likeliest.append(top_logprobs)
            answer.tokens.append(next(iter(top_logprobs)))
        return answer

    def _has_ended(self, tokens: list[int]) -> bool:
        return bool(tokens) and tokens[-1] in self._chat.stop_ids

    def _comparable(self, answer: Answer) -> list[int]:
        """The tokens that a server would send. It refuses to send a tool call that is cut short."""
        tokens = servable(self._chat, answer.tokens)
        return [] if answer.probe.tools and not self._has_ended(tokens) else tokens

    def _sampling(self) -> dict[str, float]:
        """Ask for greedy answers, unless the export is greedy already: then its settings are tested."""
        return {"temperature": 0} if self.shipped.temperature else {}

    def _llama_server_agrees(self, server: llama_cpp.Server, answer: Answer) -> bool:
        if not (tokens := self._comparable(answer)):
            return True
        request = answer.probe.request | self._sampling()
        try:
            # llama-server b9222 aborts if it has saved a recurrent model's state at the end of this prompt.
            reply = server.ask("/v1/chat/completions", **request, max_tokens=len(tokens), cache_prompt=False)
        except ProgramFailed as error:
            # After a near tie it may write other tokens than before, and it refuses to send half a character.
            has_tie = min(map(_top_margin, answer.likeliest[: len(tokens)])) <= _NEAR_TIE
            if has_tie and "\ufffd" in str(error):
                return False
            raise
        return self._reply_matches(
            "llama-server", Reply.served(reply["choices"][0]["message"]), answer, tokens
        )

    def _ask_ollama(self, server: ollama.Server, probe: Probe, most_tokens: int, **more: Any) -> Any:
        options = {"num_predict": most_tokens, "num_thread": torch.get_num_threads(), **self._sampling()}
        return server.ask("/api/chat", model="check", **probe.request, stream=False, options=options, **more)

    def _ollama_agrees(self, server: ollama.Server, answer: Answer) -> bool | None:
        """None means that Ollama tokenizes the prompt differently, which no Modelfile can mend."""
        tokens = self._comparable(answer)
        reply = self._ask_ollama(server, answer.probe, len(tokens) or 1)
        if reply.get("prompt_eval_count", len(answer.probe.ids)) != len(answer.probe.ids):
            return None
        return not tokens or self._reply_matches("Ollama", Reply.served(reply["message"]), answer, tokens)

    def _reply_matches(self, program: str, reply: Reply, answer: Answer, tokens: list[int]) -> bool:
        """Whether the reply is the text of `tokens`. Raises if it differs where there was no near tie."""
        expected = Reply.written(text_of(self._chat, tokens), answer.probe.tools)
        if reply.matches(expected):
            return True
        prefixes = (Reply.written(text_of(self._chat, tokens[: end + 1])).text for end in range(len(tokens)))
        shared = sum(reply.text.startswith(prefix.rstrip("\ufffd")) for prefix in prefixes)
        margins = [_top_margin(logprobs) for logprobs in answer.likeliest[max(0, shared - 2) : shared + 1]]
        # With tools, a server constrains the answer by a grammar, and Ollama may reorder their schemas.
        if min(margins) > _NEAR_TIE and not answer.probe.tools:
            raise _not_written(
                f"{program} answers {reply.text!r} where the model writes {expected.text!r}",
                f"{self._try_newer[program]}, or format=hf",
            )
        return False

    def _score_ollamas_answers(self, server: ollama.Server) -> dict[str, int]:
        """Without llama.cpp, tokenize Ollama's replies again and let the run's model score those."""
        answers = []
        for probe in (Probe.of(self.shipped, probe.turns) for probe in self._probes):
            reply = self._ask_ollama(server, probe, self._most_tokens(probe))
            text, ended = reply["message"]["content"], reply.get("done_reason") == "stop"
            if thought := reply["message"].get("thinking"):
                opening = "" if probe.text.rstrip().endswith(THINK) else f"{THINK}\n"
                text = opening + thought + (f"{END_THINK}\n\n{text}" if text else "")
            prompt_ids, all_ids = self._chat.encode([probe.text, probe.text + text])
            tokens = all_ids[len(prompt_ids) :]
            if ended or not tokens:
                tokens.append(self._chat.stop_id)
            answers.append(Answer(probe, tokens[: self._most_tokens(probe)], []))
        same = sum(bool(score.is_first_choice.all()) for score in score_answers(self.model, answers))
        return {"answers": len(answers), "same_answers": same}


def _top_margin(likeliest: dict[int, float]) -> float:
    """By how many nats the likeliest token beats the second."""
    best, second, *_ = *likeliest.values(), -math.inf
    return best - second


def _not_written(cause: str, remedy: str) -> GptlabError:
    return GptlabError(f"{cause}. So nothing was written. {remedy}, or accept that with check=false.")

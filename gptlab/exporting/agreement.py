"""Run a GGUF file in llama.cpp, and compare its tokens and its greedy answers with the run's.

The run's model does not decode, which would read all its weights for each token. It scores llama.cpp's
answers in one pass instead: an answer is the run's own if each of its tokens is the run's first choice.
"""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.error import HTTPError

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gptlab.data.chat import Chat
from gptlab.data.documents import composed
from gptlab.data.examples import Tokens, common_length
from gptlab.data.general import MEASURED
from gptlab.errors import GptlabError, one_line
from gptlab.exporting.gguf_families import lost_window
from gptlab.exporting.llama_cpp import Server, serving
from gptlab.hf.streaming import Streamed

log = logging.getLogger(__name__)

_MOST_EXAMPLES, _FEWEST_EXAMPLES, _ANSWER_TOKENS, _OPENING_TOKENS, _MOST_PROMPT_TOKENS = 16, 4, 48, 24, 1024
_WORK = 1e13  # parameters times tokens: a minute or two on a laptop
_MOST_LOGITS, _MOST_PASS_TOKENS = 2**25, 2048
_ALTERNATIVES, _ANSWERING_SECONDS = 20, 45
_PROSE_AND_CODE = (
    "It's 2024, and the naïve café sells 1,250 rolls.\n\n"
    "def area(side):\n    if side:\n        return side**2\n\treturn 0"
)


class _Answer(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    likeliest: list[dict[int, float]]  # for each token, the log-probabilities of the best few


def compare(
    path: Path, model: Streamed, chat: Chat, samples: Sequence[Tokens], context: int, *, plain: bool
) -> dict[str, Any]:
    """A tokenizer that differs is an error. Answers that differ are counted."""
    exact = min(context, lost_window(model.network.config.get_text_config()) or context)
    room = min(_ANSWER_TOKENS, exact // 2)
    prompts = _prompts(chat, samples, min(_MOST_PROMPT_TOKENS, exact - room), plain=plain)
    work = sum(own.numel() for own in model.network.parameters()) * (max(map(len, prompts)) + room)
    prompts = prompts[: max(_FEWEST_EXAMPLES, int(_WORK / work))]
    if path.stat().st_size > 0.8 * psutil.virtual_memory().available:
        log.warning("The file is larger than the free memory, so only its tokens are checked.")
        prompts = []
    log.info("Checking the file in llama.cpp")
    with serving(path, context, "--threads", str(torch.get_num_threads())) as server:
        try:
            report = {"texts": _compare_tokens(server, chat, samples, plain=plain)}
            answers, deadline = list[_Answer](), time.monotonic() + _ANSWERING_SECONDS
            for ids in prompts:
                if len(answers) < _FEWEST_EXAMPLES or time.monotonic() < deadline:
                    answers.append(_answer(server, chat, ids, room))
        except (OSError, LookupError) as error:
            raise GptlabError(
                f"llama-server failed on the file: {one_line(error)}. Try a newer llama.cpp, or write the "
                "file unchecked with check=false."
            ) from error
    return report | (_compare_answers(model, answers) if answers else {})


def _prompts(chat: Chat, samples: Sequence[Tokens], most_tokens: int, *, plain: bool) -> list[list[int]]:
    """What comes before each example's answer, or the opening of a plain text."""
    prompts = [
        ids[: int(marks.argmax()) if marks.argmax() > 1 else _OPENING_TOKENS].tolist()
        for ids, marks in samples
    ]
    prompts = prompts or [chat.prompt_ids(_known(chat, own), raw=plain) for own in MEASURED]
    return [list(own[-most_tokens:]) for own in dict.fromkeys(map(tuple, prompts))][:_MOST_EXAMPLES]


def _known(chat: Chat, text: str) -> str:
    """Without the characters that a char tokenizer lacks."""
    lacking = {own for own in set(text) if chat.lacks([own])}
    return composed("".join(own for own in text if own not in lacking))


def _compare_tokens(server: Server, chat: Chat, samples: Sequence[Tokens], *, plain: bool) -> int:
    """Returns the number of texts."""
    texts = [
        chat.tokenizer.decode(own.ids, skip_special_tokens=True) for own in samples[: 4 * _MOST_EXAMPLES]
    ]
    texts = [own for text in (*texts, _PROSE_AND_CODE) if (own := _known(chat, text).strip())]
    turns = [
        {"role": role, "content": text}
        for role, text in zip(("user", "assistant", "user"), MEASURED, strict=False)
    ]
    for text in texts:
        whole = text if plain else chat.render([*turns[:2], {"role": "user", "content": text}])
        ours, theirs = chat.start_ids() * plain + chat.encode([whole])[0], server.tokens(whole, start=plain)
        if ours != theirs:
            at = common_length(np.array(ours), np.array(theirs))
            ours_here, theirs_here = (
                chat.tokenizer.convert_ids_to_tokens(own[at : at + 4]) for own in (ours, theirs)
            )
            raise GptlabError(
                f"llama.cpp's tokenizer differs from the run's: it gives {theirs_here} where training had "
                f"{ours_here}. So nothing was written. Use format=hf, or accept that with check=false."
            )
    if not (plain or chat.date) and not _prompts_alike(server, chat, turns):
        log.warning("llama-server reads the chat template differently, so its answers to a chat may differ.")
    return len(texts)


def _prompts_alike(server: Server, chat: Chat, turns: list[dict[str, str]]) -> bool:
    try:
        prompt = server.ask("/apply-template", messages=turns)["prompt"]
    except HTTPError:
        return False
    return server.tokens(prompt, start=True) == chat.encode([chat.render(turns)])[0]


def _answer(server: Server, chat: Chat, prompt: list[int], most_tokens: int) -> _Answer:
    answer = _Answer(prompt, [], [])
    while len(answer.tokens) < most_tokens and not set(answer.tokens[-1:]) & set(chat.stop_ids):
        answer.likeliest.append(
            listed := server.likeliest(prompt + answer.tokens, _ALTERNATIVES, chat.stop_id)
        )
        answer.tokens.append(next(iter(listed)))
    return answer


def _compare_answers(model: Streamed, answers: Sequence[_Answer]) -> dict[str, Any]:
    longest = max(len(own.prompt) + len(own.tokens) for own in answers)
    logits = _ANSWER_TOKENS * model.network.config.get_text_config().vocab_size
    size, same, divergences = (
        max(1, min(_MOST_PASS_TOKENS // longest, _MOST_LOGITS // logits)),
        [],
        list[float](),
    )
    for at in range(0, len(answers), size):
        batch = answers[at : at + size]
        ids = pad_sequence([torch.tensor(own.prompt + own.tokens[:-1]) for own in batch], batch_first=True)
        firsts = (row * ids.size(1) + len(own.prompt) - 1 for row, own in enumerate(batch))
        keep = torch.cat(
            [first + torch.arange(len(own.tokens)) for first, own in zip(firsts, batch, strict=True)]
        )
        scores = model.logits(ids, keep)[0].split([len(own.tokens) for own in batch])
        for own, ours in zip(batch, scores, strict=True):
            same.append(ours.argmax(-1) == torch.tensor(own.tokens))
            divergences += map(_divergence, ours, own.likeliest)
    return {
        "answers": len(same),
        "same_answers": sum(bool(own.all()) for own in same),
        "same_token_share": float(torch.cat(same).float().mean()),
        "kl_divergence": sum(divergences) / len(divergences),
    }


def _divergence(logits: Tensor, theirs: dict[int, float]) -> float:
    """Of the file from the run, over the file's likeliest tokens and all the rest as one."""
    listed = logits.double().softmax(0)[list(theirs)], torch.tensor(list(theirs.values())).double().exp()
    run, file = (torch.cat([own, 1 - own.sum(0, keepdim=True)]).clamp(min=1e-6) for own in listed)
    return max(0.0, float((run * (run / file).log()).sum()))

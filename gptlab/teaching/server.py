"""A teacher behind an OpenAI-compatible server, such as Ollama or llama-server."""

import logging
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from multiprocessing.pool import ThreadPool
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from urllib3.exceptions import ReadTimeoutError
from urllib3.util import Retry

from gptlab.config.schema import TrainConfig
from gptlab.config.teachers import KEY_VARIABLE
from gptlab.data.chat.conversations import END_THINK, THINK
from gptlab.data.documents import Watcher
from gptlab.data.readers import SURROGATE
from gptlab.errors import UserError, one_line
from gptlab.teaching.replies import Ask, Reply
from gptlab.teaching.rows import api_messages
from gptlab.teaching.teacher import Teacher

log = logging.getLogger(__name__)

RETRIES, BACKOFF_SECONDS = 6, 0.5  # the waits double, and add up to half a minute
_CONNECT_SECONDS, _LONGEST_WAIT_SECONDS = 10, 600
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504, 529)
_ABOUT_ONE_PROMPT = (400, 413, 422)
_MOST_FIRST_REFUSALS = 8  # with no reply before them, they are about the requests and not the prompts
_SHOWN_MODELS, _SHOWN_CHARACTERS = 8, 300


class ServerTeacher(Teacher):
    may_reason = True

    def __init__(self, config: TrainConfig, watcher: Watcher) -> None:
        """Nothing is sent yet."""
        url, self._given_model = config.finetune.teacher or "", config.finetune.teacher_model
        super().__init__(f"{self._given_model} at {url}" if self._given_model else url, config, watcher)
        self._root = url.rstrip("/").removesuffix("/chat/completions")
        if not urlsplit(self._root).path:
            self._root += "/v1"
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} has characters that no key has. Copy the key again.")
        self._is_announced = self._has_replied = False

    @cached_property
    def _session(self) -> requests.Session:
        def authorize(request: requests.PreparedRequest) -> requests.PreparedRequest:
            if self._key:
                request.headers["Authorization"] = f"Bearer {self._key}"
            return request

        retry = Retry(
            total=RETRIES,
            connect=2,
            read=2,
            allowed_methods=None,
            status_forcelist=_WORTH_RETRYING,
            backoff_factor=BACKOFF_SECONDS,
            backoff_jitter=BACKOFF_SECONDS,
            retry_after_max=_LONGEST_WAIT_SECONDS,
            raise_on_status=False,
        )
        session = requests.Session()
        session.auth = authorize  # even with no key, or requests would send what ~/.netrc has
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(pool_maxsize=self.keys.requests, max_retries=retry))
        return session

    @cached_property
    def _model(self) -> str:
        """The one that was named, or else the server's only one."""
        if self._given_model:
            return self._given_model
        response = self._send("GET", "models")
        try:
            names = [str(model["id"]) for model in response.json()["data"] or ()]
        except (ValueError, LookupError, TypeError):
            names = []
        if len(names) != 1:
            has = f"has {self._scrubbed(', '.join(names[:_SHOWN_MODELS]))}" if names else "lists no model"
            raise UserError(
                f"The server at {self._root} {has}. Name the teacher with finetune.teacher_model."
            )
        return names[0]

    @property
    def identity(self) -> str:
        return f"{self._root} {self._model}"

    def _announce(self, asks: Sequence[Ask]) -> None:
        if not self._is_announced:
            log.warning("Your data now goes to %s, whose %s is the teacher.", self._root, self._model)
            self._is_announced = True

    def _replies(self, asks: Sequence[Ask]) -> Iterator[tuple[Ask, Reply]]:
        refusals = 0
        # Unlike those of concurrent.futures, these threads do not keep an interrupted command waiting.
        with ThreadPool(self.keys.requests) as pool:
            for ask, reply in pool.imap_unordered(lambda ask: (ask, self._reply(ask)), asks):
                self._has_replied |= not reply.refusal
                refusals += bool(reply.refusal)
                if refusals >= _MOST_FIRST_REFUSALS and not self._has_replied:
                    raise UserError(
                        f"The server at {self._root} refuses every prompt: {reply.refusal}. Check "
                        "finetune.teacher_model and distill.max_tokens."
                    )
                yield ask, reply

    def _reply(self, ask: Ask) -> Reply:
        body = {
            "model": self._model,
            "messages": api_messages(ask.conversation.turns),
            "max_tokens": ask.max_tokens,
            "temperature": ask.temperature,
        }
        if ask.temperature:
            body |= {"seed": ask.seed, "top_p": ask.top_p}
        if ask.conversation.tools:
            body["tools"] = ask.conversation.tools
        response = self._send("POST", "chat/completions", body)
        if response.status_code in _ABOUT_ONE_PROMPT:
            return Reply("", refusal=self._cause(response))
        if not response.ok:
            raise self._failure(response)
        try:
            choice = response.json()["choices"][0]
            message, ending = choice["message"], choice.get("finish_reason")
            text = _text_of(message.get("content"))
            reasoning = message.get("reasoning_content") or message.get("reasoning")
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UserError(
                f"The server at {self._root} gave no chat completion, but: {self._cause(response)}. Check "
                "that it is OpenAI-compatible; such a URL usually ends in /v1."
            ) from None
        if ending == "content_filter" or message.get("refusal") or message.get("tool_calls"):
            return Reply("", refusal="it gave a refusal or a tool call in place of an answer")
        if reasoning:
            text = f"{THINK}\n{reasoning}\n{END_THINK}\n\n{text}"
        return Reply(SURROGATE.sub("\ufffd", self._without_key(text)), is_cut=ending == "length")

    def _send(self, method: str, path: str, body: dict[str, Any] | None = None) -> requests.Response:
        """Redirects are not followed, since the data is to go to the announced address alone."""
        timeout = _CONNECT_SECONDS, self.keys.request_seconds
        try:
            response = self._session.request(
                method, f"{self._root}/{path}", json=body, timeout=timeout, allow_redirects=False
            )
        except requests.RequestException as error:
            cause = getattr(error.args[0], "reason", error.args[0]) if error.args else error
            if isinstance(cause, ReadTimeoutError):
                raise UserError(
                    f"The server at {self._root} took over {self.keys.request_seconds:g} s for an answer, "
                    "three times. Raise distill.request_seconds, or lower distill.requests. The answers so "
                    "far are cached."
                ) from None
            shown = self._scrubbed(one_line(getattr(cause, "__cause__", None) or error))
            raise UserError(
                f"Cannot reach the server at {self._root}: {shown}. Check the URL, and that the server "
                "runs. Any answers so far are cached."
            ) from None
        if response.is_redirect or response.status_code in (401, 403, *_WORTH_RETRYING):
            raise self._failure(response)
        return response

    def _failure(self, response: requests.Response) -> UserError:
        if response.is_redirect:
            remedy = f"If you trust {self._scrubbed(response.headers['location'])}, give that as the teacher"
        elif response.status_code in (401, 403):
            remedy = f"Check the key in {KEY_VARIABLE}" if self._key else f"Put its key in {KEY_VARIABLE}"
        elif response.status_code in _WORTH_RETRYING:
            remedy = "The answers so far are cached, so try again later, or with a lower distill.requests"
        else:
            remedy = "Check finetune.teacher_model, and the URL, which usually ends in /v1"
        return UserError(f"The server at {self._root} says: {self._cause(response)}. {remedy}.")

    def _cause(self, response: requests.Response) -> str:
        try:
            error = response.json()["error"]
            said = error["message"] if isinstance(error, dict) else error
        except (ValueError, LookupError, TypeError):
            said = response.text or response.reason
        return f"{response.status_code} {self._scrubbed(str(said))}"

    def _without_key(self, text: str) -> str:
        """Servers that take any key are often given a word, which an answer may well have too."""
        return text.replace(self._key, "***") if self._key and not self._key.isalpha() else text

    def _scrubbed(self, said: str) -> str:
        """A server's words on one line, without the key, which some servers repeat."""
        said = said.replace(self._key, "***") if self._key else said
        return " ".join(said.split())[:_SHOWN_CHARACTERS].rstrip(".")

    def release(self) -> None:
        if "_session" in vars(self):
            self._session.close()


def _text_of(content: str | list[dict[str, str]] | None) -> str:
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content or () if part["type"] == "text")

"""A prompt, its answer while it is being written, and the finished completion."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gptlab.engine.sampling import NUMBERS_PER_TOKEN
from gptlab.engine.text_stream import TextStream

OnText = Callable[[str], object]


@dataclass(frozen=True)
class Prompt:
    """A prompt with limits that the others do not share. Without any, a plain list of ids will do."""

    ids: Sequence[int]
    max_tokens: int | None = None  # in place of `Sampling.max_tokens`
    enough: Callable[[list[int]], bool] | None = None  # is given the answer so far, and may end it early
    seed: int | None = None  # in place of the one that follows from its number


@dataclass(frozen=True)
class Completion:
    text: str  # the continuation alone, without a stop string
    token_ids: list[int]
    stop: Literal["eos", "length"]
    tokens_per_second: float  # of all the answers so far
    stop_string: str | None = None  # which counts as `eos`
    # Under the model itself, before the temperature, the penalty and the cuts. One for each of `token_ids`.
    logprobs: list[float] = field(default_factory=list)
    stop_token: int | None = None  # the token that ended the answer, which `token_ids` leaves out
    stop_logprob: float | None = None

    @property
    def all_token_ids(self) -> list[int]:
        """With the stop token, if one ended the answer."""
        return self.token_ids if self.stop_token is None else [*self.token_ids, self.stop_token]

    @property
    def logprob(self) -> float:
        """The log-probability of the whole answer, with its stop token."""
        return sum(self.logprobs) + (self.stop_logprob or 0.0)


@dataclass(eq=False, kw_only=True)
class Answer:
    """The host holds all of an answer's state, so the answer can leave its row and go on in another."""

    prompt: Prompt
    number: int  # of its prompt
    max_tokens: int
    first_counter: int  # of its random numbers
    context: int  # the most tokens that the model takes
    stop_ids: Collection[int]
    text: TextStream
    on_text: OnText | None
    watches_text: bool  # whether each token has to be decoded as it comes

    def __post_init__(self) -> None:
        if not len(self.prompt.ids):
            raise ValueError(f"Prompt {self.number} has no tokens.")
        self.ids = list(self.prompt.ids)  # and then the answer's
        self.logprobs: list[float] = []
        self.start = max(0, len(self.ids) - self.context)  # the first of `ids` that the model sees
        self.is_done = self.max_tokens <= 0
        self._stop_token: int | None = None
        self._stop_logprob: float | None = None

    @property
    def position(self) -> int:
        """Where its last token, which the model has yet to read, goes in its row."""
        return len(self.ids) - 1 - self.start

    @property
    def tokens_left(self) -> int:
        return self.max_tokens - len(self.logprobs)

    @property
    def most_places(self) -> int:
        """That it may fill in its row."""
        return min(self.context, self.position + self.tokens_left)

    @property
    def counter(self) -> int:
        """Where the random numbers for its next token begin."""
        return self.first_counter + len(self.logprobs) * NUMBERS_PER_TOKEN

    def add(self, token: int, logprob: float) -> None:
        if token in self.stop_ids:
            self._stop_token, self._stop_logprob, self.is_done = token, logprob, True
            return
        self.ids.append(token)
        self.logprobs.append(logprob)
        if self.watches_text:
            self._show(self.text.add(token))
        enough = self.prompt.enough
        if not self.tokens_left or self.text.stopped_by is not None:
            self.is_done = True
        elif enough:
            self.is_done = enough(self.ids[len(self.prompt.ids) :])

    def make_room(self) -> None:
        """Cached keys carry their positions, so a full row cannot be cropped. It begins again further on."""
        if self.position >= self.context:
            self.start = len(self.ids) - max(1, self.context * 3 // 4)

    def completion(self, tokens_per_second: float) -> Completion:
        new_ids = self.ids[len(self.prompt.ids) :]
        self._show(self.text.finish(() if self.watches_text else new_ids))
        ended = self._stop_token is not None or self.text.stopped_by is not None
        return Completion(
            text=self.text.text,
            token_ids=new_ids,
            stop="eos" if ended else "length",
            tokens_per_second=tokens_per_second,
            stop_string=self.text.stopped_by,
            logprobs=self.logprobs,
            stop_token=self._stop_token,
            stop_logprob=self._stop_logprob,
        )

    def _show(self, text: str) -> None:
        if self.on_text:
            self.on_text(text)

"""The rows that come of a teacher's work, as a file that a person can read, mend and train on."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from gptlab.data.cache import build_once, cache_key
from gptlab.data.chat.conversations import Conversation, Turn
from gptlab.files import file_sha256

ROWS_FILE = "rows.jsonl"
Split = Literal["train", "validation", "test"]


class TaughtRow(NamedTuple):
    conversation: Conversation  # with its answer
    source: str  # the row or the passage that it came from
    split: Split = "train"


class HeldOutQuestion(NamedTuple):
    """What the verdict needs of a question on documents that is not trained on."""

    question: str
    short_answer: str  # the teacher's, whose words a right answer holds
    passage: str


@dataclass
class Written:
    """What a teacher has made of a run's data."""

    rows: list[TaughtRow] = field(default_factory=list)
    by_teacher: int = 0  # of the rows; the others came with their answers
    left_out: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)
    held_out: list[HeldOutQuestion] = field(default_factory=list)
    document_tokens: int = 0


def api_messages(turns: Sequence[Turn]) -> list[dict[str, Any]]:
    """The turns as OpenAI's API has them."""
    messages = []
    for turn in turns:
        message: dict[str, Any] = {"role": turn.role, "content": turn.text}
        if turn.calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": json.dumps(call.arguments, default=str)},
                }
                for call in turn.calls
            ]
        if turn.answers:
            message["tool_call_id"] = turn.answers.id
        messages.append(message)
    return messages


def _is_one_exchange(conversation: Conversation) -> bool:
    roles = [turn.role for turn in conversation.turns]
    return roles == ["user", "assistant"] and not (conversation.tools or conversation.turns[1].calls)


def _chat_fields(conversation: Conversation) -> dict[str, Any]:
    turns = [turn.thought_inline() for turn in conversation.turns]
    messages = api_messages(turns)
    for message, turn in zip(messages, turns, strict=True):
        if turn.role == "assistant" and not turn.learned:
            message["weight"] = 0
    return (
        {"messages": messages, "tools": conversation.tools} if conversation.tools else {"messages": messages}
    )


def _lines(rows: Sequence[TaughtRow]) -> Iterator[bytes]:
    are_exchanges = all(_is_one_exchange(row.conversation) for row in rows)
    has_splits = any(row.split != "train" for row in rows)
    for row in rows:
        if are_exchanges:
            question, answer = row.conversation.turns
            fields = {"question": question.text, "answer": answer.thought_inline().text}
        else:
            fields = _chat_fields(row.conversation)
        fields["source"] = row.source
        if has_splits:
            fields["split"] = row.split
        yield json.dumps(fields, ensure_ascii=False, default=str).encode() + b"\n"


def answers_and_sources(rows_file: Path) -> Iterator[tuple[str, str]]:
    with rows_file.open("rb") as file:
        for row in map(json.loads, file):
            yield row["answer"] if "answer" in row else row["messages"][-1]["content"], row["source"]


def store_rows(rows: Sequence[TaughtRow]) -> Path:
    """Their file, in the cache."""
    content = b"".join(_lines(rows))
    digest = hashlib.sha256(content).hexdigest()

    def check(folder: Path) -> None:
        if file_sha256(folder / ROWS_FILE) != digest:
            raise ValueError(f"{folder} is not whole")

    folder, _ = build_once(
        "teachers", cache_key(digest), lambda into: (into / ROWS_FILE).write_bytes(content), check=check
    )
    return folder / ROWS_FILE

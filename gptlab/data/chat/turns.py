"""From a list of turns as any API, app or data set writes it, to typed turns.

A fault raises ValueError with the reason why the row is broken.
"""

import re
from collections.abc import Collection
from typing import Any

from gptlab.data.chat.conversations import Call, Role, Turn, Unsupported
from gptlab.data.chat.parts import PartReader, refuse_media
from gptlab.data.chat.records import Record, as_flag, parsed, text_in
from gptlab.data.chat.tool_calls import read_calls
from gptlab.data.readers import Tally
from gptlab.data.readers.fields import MISSING, fold, is_null

# The usual names of fields, each list in order of preference.
SPEAKER_FIELDS = ("role", "from", "speaker", "sender", "author")
CONTENT_FIELDS = ("content", "value", "text", "parts", "message", "utterance")
CLEAR_PROMPT_FIELDS = ("instruction", "prompt", "question", "query")  # these can mean nothing else
SPEAKER_PROMPT_FIELDS = ("user", "human")  # these may hold an id in place of a prompt
PROMPT_FIELDS = (*CLEAR_PROMPT_FIELDS, "input", "problem", "inputs", *SPEAKER_PROMPT_FIELDS)
CLEAR_ANSWER_FIELDS = ("output", "completion", "answer", "response", "assistant")
_SINGLE_ANSWER_FIELDS = (*CLEAR_ANSWER_FIELDS, "solution", "reply", "targets")
ANSWER_FIELDS = (*_SINGLE_ANSWER_FIELDS, "answers")
CONTEXT_FIELDS = ("context", "contexts", "passage", "passages")
SYSTEM_FIELDS = (
    "system",
    "system_prompt",
    "system_message",
    "systemprompt",
    "system_instruction",
    "systeminstruction",
)
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "chain_of_thought", "complex_cot")
MEDIA_FIELDS = ("images", "image", "image_url", "image_path", "videos", "video", "audios", "audio")
_WEIGHT_FIELDS = ("weight", "train", "training", "loss", "loss_mask", "step_loss_mask", "masked")
_CALLERS = ("function_call", "tool_call", "function-call")  # in ShareGPT, these speakers make calls
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("user", "human", "prompter", "customer"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "ai", "model", "chatgpt", "agent", *_CALLERS), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "environment"), "tool"),
    **dict.fromkeys(("tool_response", "function_response", "function-response"), "tool"),
    "function_call_output": "tool",
}
# The two halves of an exchange. `user` comes last, since beside another of these it is likely an id.
_ASKING = (*(name for name in PROMPT_FIELDS if name != "user"), "customer", "q", "user")
_ANSWERING = (*_SINGLE_ANSWER_FIELDS, "bot", "gpt", "ai", "agent", "chatgpt", "a")
_LIST_OF_TURNS = re.compile(r"""\s*\[\s*\{\s*(['"])(role|from|content|value)\1""", re.IGNORECASE)
_SPOKEN = re.compile(r"\s*(?P<speaker>\w+): ?(?P<text>.*)", re.DOTALL)


def role_of(turn: Any) -> Role | None:
    return _ROLES.get(fold(str(_speaker(turn))))


def _speaker(turn: Any) -> Any:
    if not isinstance(turn := parsed(turn), dict):
        return None
    return turn["role"] if turn.get("role") else _take_speaker(Record(turn))


def _take_speaker(turn: Record) -> Any:
    if (speaker := turn.take(*SPEAKER_FIELDS)) is not None:
        return speaker
    if fold(str(turn.peek("type"))) in _ROLES:  # LangChain's messages, and the calls of OpenAI's Responses
        return turn.take("type")
    return "user" if turn.find("parts") else None  # as Gemini's API has it


def is_chat(value: Any, *, any_speaker: bool = False) -> bool:
    """Whether the value is a list of turns, or one turn.

    Unless `any_speaker` will do, the speaker must be known: an answer may be JSON with some other `role`.
    """
    if isinstance(value := parsed(value), str):
        return "'" in value[:20] and bool(_LIST_OF_TURNS.match(value))  # a printed list that was cut short
    first = parsed(value[0]) if isinstance(value, list) and value else value
    if any_speaker:
        return isinstance(value, list) and _speaker(first) is not None
    if role_of(first) is None:
        return False
    record = Record(first)
    if not record.find(*SPEAKER_FIELDS):  # `parts` and `type` are common keys, so more must fit
        return isinstance(value, list) and any(role_of(turn) == "assistant" for turn in value[1:])
    return any(map(record.has, (*CONTENT_FIELDS, "tool_calls")))


def is_exchanges(value: Any) -> bool:
    """Whether the value is a list whose items each hold a prompt and its answer."""
    if not (isinstance(value := parsed(value), list) and value):
        return False
    if isinstance(first := value[0], dict):
        return _is_exchange(Record(first))
    return isinstance(first, list | tuple) and len(first) == 2 and isinstance(first[0], str)


def is_alternating(value: Any) -> bool:
    """Whether the value is a list of texts, which two speakers may have said in turn."""
    value = parsed(value)
    return isinstance(value, list) and len(value) > 1 and all(isinstance(text, str) for text in value)


def _is_exchange(item: Record) -> bool:
    return not item.find(*SPEAKER_FIELDS) and any(map(item.has, _ASKING)) and any(map(item.has, _ANSWERING))


class TurnReader(PartReader):
    def __init__(self, tally: Tally, dropped: Collection[str]) -> None:
        super().__init__(tally, dropped)
        self.unread: list[tuple[str, Any]] = []  # the fields of the row's turns that nothing read

    def turns(self, value: Any, field: str, *, nested: bool = True) -> list[Turn]:
        """The turns in a field. `nested` is false where each turn was a row of the file."""
        if value is MISSING:
            raise ValueError(f"it has no field {field}")
        items = parsed(value)
        if isinstance(items, dict):
            items = [items]
        if not isinstance(items, list):
            kind = "whole list" if isinstance(items, str) else "list"
            raise ValueError(f"its field {field} is not a {kind} of turns")
        if is_alternating(items) and not isinstance(parsed(items[0]), dict):
            return _alternating(items, field)
        turns: list[Turn] = []
        for index, item in enumerate(map(parsed, items)):  # datasets' Json feature gives each as a string
            path = f"{field}[{index}]"
            if isinstance(item, list | tuple) and len(item) == 2:
                item = _pair_as_object(*item)
            if not isinstance(item, dict):
                raise ValueError(f"its field {path} is not a turn with a role")
            record = Record(item, self.dropped)
            turns += self._exchange(record, path) if _is_exchange(record) else self.turn(record, path)
            record.note_unused(self.tally, f"{field}." if field and nested else "")
            self.unread += record.unread()
        return turns

    def _exchange(self, item: Record, path: str) -> list[Turn]:
        prompt_parts = [item.take(*_ASKING), item.take("input"), item.take(*CONTEXT_FIELDS)]
        prompt = "\n\n".join(filter(None, dict.fromkeys(text_in(part, path) for part in prompt_parts)))
        answer = Turn("assistant", text_in(item.take(*_ANSWERING), path))
        turns = [Turn("user", prompt), self._with_answer_fields(answer, item, path)]
        if system := item.take(*SYSTEM_FIELDS):
            turns.insert(0, Turn("system", text_in(system, path)))
        return turns

    def turn(self, record: Record, path: str) -> list[Turn]:
        """One message. It gives several turns if tools' results are among its parts."""
        speaker = _take_speaker(record)
        if (role := _ROLES.get(fold(str(speaker)))) is None:
            found = "has no role" if speaker is None else f"has the role {speaker!r}"
            raise ValueError(f"its field {path} {found}, where system, user, assistant or tool is expected")
        if name := record.find(*MEDIA_FIELDS):
            raise refuse_media(f"field {path}.{name}", name)
        names = (*CONTENT_FIELDS, "output") if role == "tool" else CONTENT_FIELDS
        key = record.find(*names) or next(filter(record.has, names), "content")
        content, content_path = record.get(key), f"{path}.{key}"
        if content is MISSING or is_null(content):
            content = None

        if role == "tool":
            return self._tool_results(record, content, content_path, has_parts=key == "parts")
        if fold(speaker) in _CALLERS:
            call = content or {name: record.take(name) for name in ("name", "arguments", "call_id")}
            turns = [self._calling_turn(call, content_path)]
        elif isinstance(content, list):
            turns = self.parts(role, content, content_path)
            record.take("text")  # Claude's export repeats the parts as one string
        else:
            turns = [Turn(role, text_in(content, content_path))]

        if role != "assistant":
            _accept_unlearned_mark(record)
            if attached := self.attached(record, path):
                turns.append(Turn(role, f"{attached}\n\n{turns.pop().text}".rstrip()))
            return turns
        last = turns.pop() if turns[-1].role == role else Turn(role, "")
        last = self._with_answer_fields(last, record, path)
        if content is None and not (last.text or last.calls or last.reasoning or self.dropped):
            raise ValueError(f"its field {path}.content is {'null' if record.has(key) else 'missing'}")
        turns = [turn._replace(learned=last.learned) if turn.role == role else turn for turn in turns]
        return turns if turns and last.is_empty else [*turns, last]

    def _tool_results(self, record: Record, content: Any, path: str, *, has_parts: bool) -> list[Turn]:
        name, call_id = record.take("name", "tool_name"), record.take("tool_call_id", "call_id")
        if has_parts and isinstance(content, list):
            return self.parts("tool", content, path)
        call = Call(str(name or ""), {}, str(call_id or "")) if name or call_id else None
        return [Turn("tool", self.result_text(content, path), answers=call)]

    def _with_answer_fields(self, turn: Turn, record: Record, path: str) -> Turn:
        """The answer with the reasoning, calls, refusal and weight that stand beside its content."""
        if name := record.find(*REASONING_FIELDS):
            turn = turn._replace(reasoning=text_in(record.take(name), f"{path}.{name}"))
        if name := record.find("tool_calls", "function_call", "function_calls"):
            calls = read_calls(record.take(name), f"{path}.{name}", self.tools)
            turn = turn._replace(calls=turn.calls + calls)
        if not turn.text and record.find("refusal"):
            turn = turn._replace(text=text_in(record.take("refusal"), f"{path}.refusal"))
        if name := record.find(*_WEIGHT_FIELDS):
            weight = record.take(name)
            if (learned := _is_learned(name, weight)) is None:
                raise Unsupported(
                    f"its field {path}.{name} is {weight!r}, and a turn is either learned (1) or not (0). To "
                    f"learn every answer alike, give finetune.drop={name}",
                    name,
                )
            turn = turn._replace(learned=learned)
        return turn

    def _calling_turn(self, content: Any, path: str) -> Turn:
        """LLaMA-Factory may put a think block before the call."""
        turn = Turn("assistant", "")
        if isinstance(content, str):
            turn = Turn("assistant", content).thought_apart()
            content = turn.text
        return turn._replace(text="", calls=read_calls(content, path, self.tools))


def _is_learned(field: str, weight: Any) -> bool | None:
    """None if the weight is neither true nor false."""
    flag = as_flag(weight)
    if flag is not None and field == "masked":
        return not flag
    return flag


def _accept_unlearned_mark(prompt: Record) -> None:
    """A mark that says that a prompt carries no loss is true, and counts as read. Any other is reported."""
    name = prompt.find(*_WEIGHT_FIELDS)
    if name and _is_learned(name, prompt.peek(name)) is False:
        prompt.take(name)


def _pair_as_object(first: Any, second: Any) -> dict[str, Any]:
    """A list of two is a role with its content, or else a question with its answer."""
    if fold(str(first)) in _ROLES:
        return {"role": first, "content": second}
    return {"user": first, "bot": second}


def _alternating(texts: list[str], field: str) -> list[Turn]:
    """The user speaks first, unless each text names its speaker."""
    spoken = [found for text in texts if (found := _SPOKEN.match(text)) and fold(found["speaker"]) in _ROLES]
    if len(spoken) == len(texts):
        return [Turn(_ROLES[fold(found["speaker"])], text_in(found["text"], field)) for found in spoken]
    return [
        Turn("assistant" if index % 2 else "user", text_in(text, field)) for index, text in enumerate(texts)
    ]

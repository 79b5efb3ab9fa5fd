"""From a list of turns as any API, app or data set writes it, to typed turns.

A fault raises ValueError with the reason why the row is broken.
"""

import ast
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from gptlab.data.conversations import Call, Role, Turn, Unsupported
from gptlab.data.readers import SURROGATE, Number, Tally, composed
from gptlab.data.readers.fields import MISSING, fold, is_blank, lookup, note_unused
from gptlab.data.readers.json_rows import loads

SPEAKER_FIELDS = ("role", "from", "speaker", "sender", "author")
CONTENT_FIELDS = ("content", "value", "text", "parts", "message", "utterance")
ANSWER_FIELDS = ("output", "completion", "answer", "response", "assistant", "solution", "reply", "targets")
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
_WEIGHT_FIELDS = ("weight", "train", "training", "loss", "loss_mask", "step_loss_mask")
_CALLERS = ("function_call", "tool_call", "function-call")  # ShareGPT's speakers of calls
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("user", "human", "prompter", "customer"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "ai", "model", "chatgpt", "agent", *_CALLERS), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "environment"), "tool"),
    **dict.fromkeys(("tool_response", "function_response", "function-response"), "tool"),
}
_MEDIA = re.compile("image|audio|video|file|document|inline_?data")
_LIST_OF_TURNS = re.compile(r"""\s*\[\s*\{\s*(['"])(role|from|content|value)\1""", re.IGNORECASE)


class Record:
    """An object whose fields are found in any letter case. It knows which of them were read."""

    __slots__ = ("_fields", "_read", "_value")

    def __init__(
        self, value: dict[str, Any], dropped: Collection[str] = (), outer: "Record | None" = None
    ) -> None:
        """It has the fields of the `outer` record too, where it lacks them itself."""
        self._value = value
        self._read: set[str] = outer._read if outer else set()
        self._fields: dict[str, Any] = {fold(str(key)): own for key, own in value.items()}
        if outer:
            self._fields = outer._fields | self._fields
        for name in dropped:
            self._fields.pop(name, None)

    def find(self, *names: str) -> str | None:
        """The first of these folded names that has a value."""
        for name in filter(self._fields.__contains__, names):
            if not is_blank(self._fields[name]):
                return name
        return None

    def take(self, *names: str) -> Any:
        """The first of them that has a value, or None."""
        if (name := self.find(*names)) is None:
            return None
        self._read.add(name)
        return self._fields[name]

    def get(self, path: str) -> Any:
        """By a name as a user gives it, or a dotted path. MISSING if there is no such field."""
        self._read.add(name := fold(path))
        return (
            self._fields[name]
            if name in self._fields
            else lookup(self._fields, path)
            if "." in path
            else MISSING
        )

    def peek(self, name: str) -> Any:
        return self._fields.get(name)

    def has(self, name: str) -> bool:
        return name in self._fields

    def was_read(self, name: str) -> bool:
        return name in self._read

    def note_unused(self, tally: Tally, prefix: str = "") -> None:
        if len(self._fields) != len(self._value) or not self._read.issuperset(self._fields):
            note_unused(self._value, self._read, tally, prefix)


def parsed(value: Any) -> Any:
    """A table holds a list in one cell: as JSON, or as Python prints it, which is how pandas saves one."""
    if isinstance(value, str) and value[:20].lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return loads(value)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # numpy puts no commas between an array's lines. A string's own line ends are escaped.
            source = re.sub(r"(?<=[}\])'\"])\n(?=\s*[\[{'\"a])", ",", value.strip())
            return ast.literal_eval(_Arrays().visit(ast.parse(source, mode="eval")))
    return value


class _Arrays(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> Any:
        return self.visit(node.args[0]) if getattr(node.func, "id", "") == "array" and node.args else node


def role_of(turn: Any) -> Role | None:
    return _ROLES.get(fold(str(_speaker(turn))))


def _speaker(turn: Any) -> Any:
    if not isinstance(turn := parsed(turn), dict):
        return None
    return turn["role"] if turn.get("role") else Record(turn).take(*SPEAKER_FIELDS)


def is_chat(value: Any, *, any_speaker: bool = False) -> bool:
    """Whether it is a list of turns, or one. An answer may be JSON with a `role` of some other kind."""
    if isinstance(value := parsed(value), str):
        return "'" in value[:20] and bool(_LIST_OF_TURNS.match(value))  # and was cut short
    first = parsed(value[0]) if isinstance(value, list) and value else value
    if any_speaker:
        return isinstance(value, list) and _speaker(first) is not None
    return role_of(first) is not None and any(map(Record(first).has, (*CONTENT_FIELDS, "tool_calls")))


def text_in(value: Any, field: str) -> str:
    if isinstance(value, str):
        return composed(value if value.isascii() else SURROGATE.sub("\ufffd", value))
    if value is MISSING:
        raise ValueError(f"it has no field {field}")
    if value is None or value != value:
        return ""
    if isinstance(value, bool | int | float):  # as the answer to a sum may be
        return as_json(value)
    kind = "an object" if isinstance(value, dict) else "bytes" if isinstance(value, bytes) else "a list"
    raise ValueError(f"its field {field} is {kind}, not text")


def as_json(value: Any) -> str:
    """With each number as it was written."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_json(str(key))}: {as_json(own)}" for key, own in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_json, value)) + "]"
    return value.spelling if isinstance(value, Number) else json.dumps(value, ensure_ascii=False, default=str)


def as_flag(value: Any) -> bool | None:
    """True or false however a file spells them, or None for anything else."""
    word = fold(str(value)).removesuffix(".0") if isinstance(value, str | int | float) else ""
    return True if word in ("1", "true", "yes") else False if word in ("0", "false", "no") else None


def refuse_media(field: str, key: str = "images") -> Unsupported:
    return Unsupported(
        f"its {field} is not text, and gptlab trains only on text. To train on the rest, give "
        f"finetune.drop={key}",
        key,
    )


class TurnReader:
    """`columnar` rows come from Parquet or the Hub, where an object has a null for each key of any other."""

    def __init__(self, tally: Tally, dropped: Collection[str], *, columnar: bool) -> None:
        self.tally, self.dropped, self._columnar = tally, dropped, columnar

    def turns(self, value: Any, field: str, *, nested: bool = True) -> list[Turn]:
        """Unless they are `nested` in a field, each turn was a row of its file."""
        if value is MISSING:
            raise ValueError(f"it has no field {field}")
        if not isinstance(listed := [value] if isinstance(value := parsed(value), dict) else value, list):
            raise ValueError(f"its field {field} is not a {'whole ' * isinstance(value, str)}list of turns")
        turns: list[Turn] = []
        for index, own in enumerate(listed):
            if not isinstance(own := parsed(own), dict):  # datasets' Json feature gives each as a string
                raise ValueError(f"its field {field}[{index}] is not a turn with a role")
            turns += self.turn(record := Record(own, self.dropped), f"{field}[{index}]")
            record.note_unused(self.tally, f"{field}." if field and nested else "")
        return turns

    def turn(self, record: Record, path: str) -> list[Turn]:
        """More than one, if it holds tools' results as parts."""
        speaker = record.take(*SPEAKER_FIELDS)
        if (role := _ROLES.get(fold(str(speaker)))) is None:
            found = "has no role" if speaker is None else f"has the role {speaker!r}"
            raise ValueError(f"its field {path} {found}, where system, user, assistant or tool is expected")
        if name := record.find(*MEDIA_FIELDS):
            raise refuse_media(f"field {path}.{name}", name)
        key = record.find(*CONTENT_FIELDS) or next(filter(record.has, CONTENT_FIELDS), "content")
        content, turn, results = record.take(key), Turn(role, ""), list[Turn]()
        if isinstance(record.peek(key), str):
            content = record.peek(key)  # even if it is only spaces
        if fold(speaker) in _CALLERS:
            turn = self._called(turn, content, f"{path}.{key}")
        elif isinstance(content, list) and (role != "tool" or all(map(_is_text_part, content))):
            turn = self._with_parts(turn, content, f"{path}.{key}", results)
        elif role == "tool" and isinstance(content, list | dict):
            turn = turn._replace(text=text_in(as_json(content), key))
        else:
            turn = Turn(role, text_in(content, f"{path}.{key}"))
        if role == "tool":
            named = (record.take("name", "tool_name"), record.take("tool_call_id", "call_id"))
            turn = turn._replace(
                answers=Call(str(named[0] or ""), {}, str(named[1] or "")) if any(named) else None
            )
        elif role == "assistant":
            turn = self._as_answer(turn, record, path)
            if content is None and not (turn.text or turn.calls or turn.reasoning or self.dropped):
                raise ValueError(f"its field {path}.content is {'null' if record.has(key) else 'missing'}")
        else:
            self._check_context(record)
        return [*results, *[turn] * (not results or not turn.is_empty)]

    def _as_answer(self, turn: Turn, record: Record, path: str) -> Turn:
        if name := record.find(*REASONING_FIELDS):
            turn = turn._replace(reasoning=text_in(record.take(name), f"{path}.{name}"))
        if name := record.find("tool_calls", "function_call", "function_calls"):
            turn = turn._replace(calls=turn.calls + self.calls(record.take(name), f"{path}.{name}"))
        if not turn.text and record.find("refusal"):
            turn = turn._replace(text=text_in(record.take("refusal"), f"{path}.refusal"))
        if name := record.find(*_WEIGHT_FIELDS, "masked"):
            if (flag := as_flag(weight := record.take(name))) is None:
                raise Unsupported(
                    f"its field {path}.{name} is {weight!r}, and a turn is either learned (1) or not (0). To "
                    f"learn every answer alike, give finetune.drop={name}",
                    name,
                )
            turn = turn._replace(learned=flag != (name == "masked"))
        return turn

    def _check_context(self, record: Record) -> None:
        """A mark that says that a prompt carries no loss is honoured. Any other stays unused."""
        name = record.find(*_WEIGHT_FIELDS, "masked")
        if name and as_flag(record.peek(name)) == (name == "masked"):
            record.take(name)

    def _with_parts(self, turn: Turn, parts: list[Any], path: str, results: list[Turn]) -> Turn:
        """OpenAI's, Anthropic's and Gemini's parts of a turn's content."""
        for index, part in enumerate(parts):
            if not isinstance(part, dict):
                turn = turn._replace(text=turn.text + text_in(part, f"{path}[{index}]"))
                continue
            own, where = Record(part), f"{path}[{index}]"
            present = (fold(key) for key, value in part.items() if not is_blank(value))
            kind = fold(str(own.take("type", "content_type") or next(present, "text")))
            if _MEDIA.search(kind) and kind != "audio_transcription":
                if "images" not in self.dropped:
                    raise refuse_media(f"field {where}, of the type {kind},")
                self.tally.not_read(f"parts of the type {kind}")
                continue
            if kind in ("thinking", "reasoning") or as_flag(own.take("thought")):
                thought = text_in(own.take("thinking", "reasoning", *CONTENT_FIELDS), where)
                turn = turn._replace(reasoning=turn.reasoning + thought)
            elif kind in ("tool_use", "tool_call", "function_call", "functioncall"):
                turn = turn._replace(calls=turn.calls + self.calls(own.take(kind, "value") or part, where))
                continue
            elif kind in ("tool_result", "function_response", "functionresponse"):
                own = Record(inner) if isinstance(inner := own.take(kind), dict) else own
                call = Call(str(own.take("name") or ""), {}, str(own.take("tool_use_id", "id") or ""))
                (result,) = self.turn(
                    Record({"role": "tool", "content": own.take("content", "response")}), where
                )
                results.append(result._replace(answers=call))
            elif (name := next(filter(own.has, ("text", "value", "content", "refusal")), None)) is not None:
                name = own.find("text", "value", "content", "refusal") or name
                turn = turn._replace(text=turn.text + text_in(own.get(name), where))
            else:
                raise ValueError(f"its field {where} is a part of the type {kind}, with no text")
            own.note_unused(self.tally, re.sub(r"\[\d+\]", "", path) + ".")
        return turn

    def _called(self, turn: Turn, content: Any, path: str) -> Turn:
        """LLaMA-Factory may put a think block before the call."""
        if isinstance(content, str) and (turn := Turn("assistant", content).thought_apart()).text != content:
            content = turn.text
        return turn._replace(text="", calls=self.calls(content, path))

    def calls(self, value: Any, path: str) -> tuple[Call, ...]:
        calls = []
        for own in map(parsed, value if isinstance(value := parsed(value), list) else [value]):
            outer = Record(own if isinstance(own, dict) else {})
            call = Record(inner) if isinstance(inner := parsed(outer.take("function")), dict) else outer
            if not isinstance(name := call.take("name"), str):
                raise ValueError(f"its field {path} is not a call with a name and arguments")
            arguments = parsed(call.take("arguments", "parameters", "input", "args")) or {}
            if not isinstance(arguments, dict):
                raise ValueError(f"the arguments in its field {path} are not a JSON object")
            calls.append(Call(name, self._plain(arguments), str(outer.take("id", "call_id") or "")))
        return tuple(calls)

    def tools(self, value: Any, field: str) -> list[dict[str, Any]] | None:
        """Templates expect each function wrapped as OpenAI wraps it."""
        tools, listed = [], list(map(parsed, value if isinstance(value := parsed(value), list) else [value]))
        declared = (  # Gemini's lie one level down
            Record(own).take("functiondeclarations", "function_declarations")
            if isinstance(own, dict)
            else None
            for own in listed
        )
        for own in (one for outer, inner in zip(listed, declared, strict=True) for one in inner or [outer]):
            if not isinstance(own := self._plain(own), dict):
                raise ValueError(f"its field {field} is not a list of JSON schemas")
            bare = {"parameters" if k == "input_schema" else k: v for k, v in own.items() if k != "type"}
            function = inner if isinstance(inner := own.get("function"), dict) else bare
            # Many print it as JSON, so its keys go in the order in which programs send them.
            first = {key: function[key] for key in ("name", "description", "parameters") if key in function}
            tools.append({"type": "function", "function": first | function})
            if function is inner:
                note_unused(own, ("type", "function"), self.tally, f"{field}.")
        return tools or None

    def _plain(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {k: self._plain(v) for k, v in value.items() if not (self._columnar and v is None)}
        if isinstance(value, list | tuple):
            return [self._plain(own) for own in value]
        return text_in(value, "") if isinstance(value, str) else value

    def kept_branch(self, row: Record) -> list[Turn]:
        """ChatGPT's export has a tree, with a branch for each edit and each regenerated answer."""
        nodes, branch = row.get("mapping"), dict[Any, Any]()
        if not (isinstance(nodes, dict) and all(isinstance(node, dict) for node in nodes.values())):
            raise ValueError("its field mapping is not a tree of messages")
        at = row.take("current_node") or next(reversed(nodes), None)
        while isinstance(at, str) and at in nodes and at not in branch:
            branch[at], at = nodes[at].get("message"), nodes[at].get("parent")
        if len(branch) < len(nodes):
            notice = "Of a ChatGPT conversation with edits, only the branch that was kept is read."
            self.tally.notices.setdefault("branches", notice)
        return [
            turn for own in reversed(branch.values()) if isinstance(own, dict) for turn in self._exported(own)
        ]

    def _exported(self, message: dict[str, Any]) -> Iterator[Turn]:
        role, content = lookup(message, "author.role"), message.get("content")
        content = content if isinstance(content, dict) else {}
        kind, said = (
            content.get("content_type"),
            content.get("parts") or content.get("text") or content.get("result"),
        )
        if kind == "thoughts":
            thoughts = (text_in(lookup(own, "content"), "thoughts") for own in content.get("thoughts") or ())
            yield Turn("assistant", "", "\n\n".join(thoughts))
        elif not said or lookup(message, "metadata.is_visually_hidden_from_conversation") is True:
            if said != [""] and kind not in ("text", None):
                self.tally.not_read(f"mapping.{kind}")
        else:
            record = Record({"role": role, "content": said, "name": lookup(message, "author").get("name")})
            for turn in self.turn(record, "mapping.message"):
                if role == "assistant" and (tool := message.get("recipient")) not in ("all", None):
                    arguments = own if isinstance(own := parsed(turn.text), dict) else {"input": turn.text}
                    yield Turn("assistant", "", calls=(Call(str(tool), arguments),))
                elif not turn.is_empty:
                    yield turn


def _is_text_part(part: Any) -> bool:
    """A tool's result may be any list."""
    return isinstance(part, str) or (
        isinstance(part, dict)
        and bool({"type", "content_type"} & part.keys())
        and ("text" in part or bool(_MEDIA.search(str(part.get("type") or part.get("content_type")))))
    )

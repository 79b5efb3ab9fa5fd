"""A turn's content as a list of parts, as OpenAI's, Anthropic's and Gemini's APIs and apps write it."""

import re
from collections.abc import Collection
from typing import Any

from gptlab.data.chat.conversations import Call, Role, Tools, Turn, Unsupported
from gptlab.data.chat.records import Record, as_flag, as_json, text_in
from gptlab.data.chat.tool_calls import read_calls
from gptlab.data.readers import Tally
from gptlab.data.readers.fields import as_list, fold, is_blank, lookup

_MEDIA = re.compile("image|audio(?!_transcription)|video|file|document|inline_?data|container_upload")
_CALL = re.compile(r"(\w+_)?tool_?use|tool_call|function_?call")
_RESULT = re.compile(r"(\w+_)?tool_?result|function_?response")
_CODE, _CODE_RESULT = re.compile("executable_?code"), re.compile("code_?execution_?result")
# Only the API itself can read parts of these types.
_OPAQUE = re.compile("redacted_thinking|thought_?signature|token_budget|cache_?point|flag")
# Gemini's parts have no type. These keys stand beside the one that tells their kind.
_METADATA = re.compile("thought(_?signature)?|(video|part)_?metadata|media_?resolution")
_TEXT_FIELDS = ("text", "value", "content", "refusal")


def refuse_media(field: str, key: str = "images") -> Unsupported:
    return Unsupported(
        f"its {field} is not text, and gptlab trains only on text. To train on the rest, give "
        f"finetune.drop={key}",
        key,
    )


class PartReader:
    def __init__(self, tally: Tally, dropped: Collection[str]) -> None:
        self.tally, self.dropped = tally, dropped
        self.tools: Tools = []  # those of the row that is being read

    def parts(self, role: Role, parts: list[Any], path: str) -> list[Turn]:
        """The turn that these parts make up, or several turns if tools' results are among them."""
        turns: list[Turn] = []
        turn, after_citation = Turn(role, ""), False
        for index, part in enumerate(parts):
            part = part if isinstance(part, dict) else {"text": part}
            record, kind, where = Record(part), _kind_of(part), f"{path}[{index}]"
            record.take("type", "content_type")
            if _CALL.fullmatch(kind):
                calls = read_calls(record.take(kind, "value") or part, where, self.tools)
                turn = turn._replace(calls=turn.calls + calls)
                continue
            if _CODE.fullmatch(kind):
                calls = read_calls({"name": "code_execution", "args": record.take(kind)}, where, self.tools)
                turn = turn._replace(calls=turn.calls + calls)
            elif _RESULT.fullmatch(kind) or _CODE_RESULT.fullmatch(kind):
                if role == "assistant" and not turn.is_empty:  # the answer goes on after its call's result
                    turns.append(turn)
                    turn = Turn(role, "")
                turns.append(self._result(record, kind, where))
            elif _OPAQUE.fullmatch(kind):
                self.tally.not_read(f"parts of the type {kind}")
                continue
            elif kind in ("thinking", "reasoning") or as_flag(record.take("thought")):
                thought = text_in(record.take("thinking", "reasoning", *_TEXT_FIELDS), where)
                turn = turn._replace(reasoning=_joined(turn.reasoning, thought, generated=True))
            else:
                text, cited = self._part_text(record, kind, where), isinstance(record.take("citations"), list)
                if role == "assistant" and (cited or after_citation):  # a citation cuts a sentence anywhere
                    turn = turn._replace(text=turn.text + text)
                else:
                    turn = turn._replace(text=_joined(turn.text, text, generated=role == "assistant"))
                after_citation = cited
            record.note_unused(self.tally, re.sub(r"\[\d+\]", "", path) + ".")
        return turns if turns and turn.is_empty else [*turns, turn]

    def result_text(self, content: Any, path: str) -> str:
        """A tool's result is text, parts of text, or any JSON."""
        if isinstance(content, list) and all(map(_is_text_part, content)):
            return self.parts("tool", content, path)[-1].text
        return text_in(
            as_json(_without_encrypted(content)) if isinstance(content, list | dict) else content, path
        )

    def attached(self, message: Record, path: str) -> str:
        """The text of the files that were sent with a message, as Claude's export has it."""
        texts: dict[tuple[str | None, int], str] = {}  # by the file's name and its place in its list
        for field in ("attachments", "files"):
            files = message.peek(field)
            if not (isinstance(files, list) and all(isinstance(file, dict) for file in files)):
                continue
            if not any("file_name" in file or "extracted_content" in file for file in files):
                continue
            for number, file in enumerate(message.take(field)):
                name, text = file.get("file_name"), file.get("extracted_content")
                if not is_blank(text):
                    texts[name, number] = text_in(f"{name}:\n{text}" if name else text, path)
                elif name not in (known for known, _ in texts):
                    self._pass_over_media(f"field {path}.{field}, with {name},", field)
        return "\n\n".join(texts.values())

    def _result(self, part: Record, kind: str, where: str) -> Turn:
        inner = part.take(kind)
        result = Record(inner) if isinstance(inner, dict) else part
        name, call_id = result.take("name"), result.take("tool_use_id", "tooluseid", "id")
        call = Call(str(name or ""), {}, str(call_id or ""))
        content = result.take("content", "response", "output")
        return Turn("tool", self.result_text(content, f"{where}.content"), answers=call)

    def _part_text(self, part: Record, kind: str, where: str) -> str:
        if kind in ("document", "search_result") and (body := _document_body(part)) is not None:
            texts = [text_in(part.take(name), where) for name in ("title", "context")]
            return "\n\n".join(filter(None, [*texts, self.parts("user", as_list(body), where)[-1].text]))
        if _MEDIA.search(kind):
            self._pass_over_media(f"field {where}, of the type {kind},", f"parts of the type {kind}")
            part.take(*part)  # so that its content is not reported as unread too
            return ""
        name = part.find(*_TEXT_FIELDS) or next(filter(part.has, _TEXT_FIELDS), None)
        if name is None:
            raise ValueError(f"its field {where} is a part of the type {kind}, with no text")
        return text_in(part.get(name), where)

    def _pass_over_media(self, described: str, name: str) -> None:
        if "images" not in self.dropped:
            raise refuse_media(described)
        self.tally.not_read(name)


def _kind_of(part: dict[str, Any]) -> str:
    if named := part.get("type") or Record(part).take("type", "content_type"):
        return fold(str(named))
    present = [fold(str(key)) for key, value in part.items() if not is_blank(value)]
    if kind := next((key for key in present if not _METADATA.fullmatch(key)), None):
        return kind
    return "thought_signature" if present else "text"


def _document_body(part: Record) -> Any:
    """The text of a document in Anthropic's form. None if it is a PDF, or is only named."""
    source = part.take("source")
    if lookup(source, "type") == "text":
        return lookup(source, "data")
    return lookup(source, "content") if lookup(source, "type") == "content" else part.take("content")


def _joined(before: str, after: str, *, generated: bool) -> str:
    """Parts are paragraphs, unless they bring their spacing, or a stream cut an answer within a sentence."""
    if not (before and after) or before[-1].isspace() or after[0].isspace() or after[0] in ".,;:!?)。，":
        return before + after
    in_mid_sentence = before[-1] not in ".:!?`。！？" and after[0].isalnum() and not after[0].isupper()
    return before + after if generated and in_mid_sentence else f"{before}\n\n{after}"


def _without_encrypted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_encrypted(part) for key, part in value.items() if key != "encrypted_content"}
    return list(map(_without_encrypted, value)) if isinstance(value, list) else value


def _is_text_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return isinstance(part, str)
    kind = part.get("type") or part.get("content_type")
    return bool(kind) and ("text" in part or kind == "search_result" or bool(_MEDIA.search(str(kind))))

"""What one row says, in each layout: the turns of its conversations, or its text."""

from collections.abc import Sequence
from typing import Any

from gptlab.config.schema import FinetuningConfig
from gptlab.data.chat.branches import (
    REPLY_FIELDS,
    best_chats,
    best_of,
    chatgpt_turns,
    kept_messages,
)
from gptlab.data.chat.conversations import Turn
from gptlab.data.chat.doubts import LeftOut
from gptlab.data.chat.layout_detection import (
    INPUT_FIELDS,
    MESSAGE_FIELDS,
    Layout,
    names_in,
    prompt_of_pair,
)
from gptlab.data.chat.ratings import transcript_turns
from gptlab.data.chat.records import Record, as_json, parsed, text_in
from gptlab.data.chat.tool_calls import read_calls
from gptlab.data.chat.turns import (
    ANSWER_FIELDS,
    CONTEXT_FIELDS,
    PROMPT_FIELDS,
    REASONING_FIELDS,
    TurnReader,
    is_alternating,
    is_chat,
    is_exchanges,
)
from gptlab.data.readers import Tally
from gptlab.data.readers.fields import as_list, fold, is_blank
from gptlab.data.readers.prose import is_prose, strings_in

Content = list[Turn] | str


class ContentReader(TurnReader):
    def __init__(
        self, name: str, keys: FinetuningConfig, text_field: str, tally: Tally, dropped: frozenset[str]
    ) -> None:
        super().__init__(tally, dropped)
        self._name, self._keys, self._text_field, self._place = name, keys, text_field, ""
        self._named = set(map(fold, (*names_in(keys.prompt_field), *names_in(keys.answer_field))))
        self._left_out = LeftOut(name, keys)

    def _notice(self, topic: str, text: str) -> None:
        self.tally.notices.setdefault(topic, f"{text}, as in {self._name}, {self._place}.")

    def contents(self, row: Record, layout: Layout) -> Sequence[Content]:
        match layout.kind:
            case "text":
                as_text = text_in if self._text_field == "auto" else _as_text
                parts = [as_text(row.get(field), field) for field in layout.fields]
                return [parts[0] if len(parts) == 1 else "\n\n".join(filter(str.strip, parts))]
            case "chat":
                return [self._chat(row, layout)]
            case "turn rows":
                return [self._after(row, CONTEXT_FIELDS, self.turns(row.get("turns"), "turns", nested=False))]
            case "ChatGPT":
                return [chatgpt_turns(row, self)]
            case "tree":
                if not (field := layout.fields[0]):
                    return best_chats(row, self)
                if not isinstance(root := parsed(row.get(field)), dict):
                    raise ValueError(f"its field {field} is not a turn with replies")
                return best_chats(Record(root, self.dropped), self)
            case "pairs":
                prompt = self._prompt(row, layout.fields[0], layout.extras)
                return [self._history(row) + _followed(prompt, self._answer(row, layout.fields[1]))]
            case "preferences":
                return self._preferred(row, layout)

    def _chat(self, row: Record, layout: Layout) -> list[Turn]:
        field, keys = layout.fields[0], self._keys
        turns = self.turns(kept_messages(row.get(field), row, self.tally), field)
        if keys.answer_field and not (keys.messages_field and turns and turns[-1].role == "assistant"):
            turns = _followed(turns, self._answer(row, keys.answer_field))
        elif turns and turns[-1].role != "assistant" and (name := row.find(*ANSWER_FIELDS)):
            turns += self._answer(row, name)
        elif asked := row.find(*PROMPT_FIELDS[:4]):
            question, answer = row.peek(asked), row.find(*ANSWER_FIELDS)
            if all(turn.role != "user" for turn in turns):
                turns = self._after(row, [asked], turns)
            elif answer and isinstance(question, str) and not _are_among(turns, question, row.peek(answer)):
                turns = _followed([*turns, *self._prompt(row, asked, ())], self._answer(row, answer))
        return self._after(row, layout.extras, turns)

    def _after(self, row: Record, fields: Sequence[str], turns: list[Turn]) -> list[Turn]:
        """A chat with what these fields hold before its first question, unless it has that already."""
        earlier, texts = self._extras(row, fields)
        if not (earlier or texts):
            return turns
        said = "\n".join(turn.text for turn in turns)
        if texts := [text for text in texts if text.strip() not in said]:
            at = next((at for at, turn in enumerate(turns) if turn.role != "system"), len(turns))
            if turns[at:] and turns[at].role == "user":
                texts.append(turns.pop(at).text)
            turns.insert(at, Turn("user", "\n\n".join(texts)))
        return turns if all(turn.text in said for turn in earlier) else earlier + turns

    def _prompt(self, row: Record, field: str, extras: Sequence[str]) -> list[Turn]:
        self._left_out.prompt_fields[fold(field)] = None
        if is_chat(asked := row.get(field)):
            return self._after(row, extras, self.turns(asked, field))
        first = (
            _as_text(asked, field)
            if fold(field) in (*self._named, *CONTEXT_FIELDS)
            else text_in(asked, field)
        )
        earlier, texts = self._extras(row, extras)
        question = Turn("user", "\n\n".join(filter(str.strip, [first, *texts])))
        if earlier and earlier[-1].role == "user" and earlier[-1].text.strip() == question.text.strip():
            earlier.pop()
        return [*earlier, question]

    def _extras(self, row: Record, fields: Sequence[str]) -> tuple[list[Turn], list[str]]:
        """What they add to a prompt: earlier turns, which are not learned, and texts."""
        turns: list[Turn] = []
        texts: list[str] = []
        for field in fields:
            if fold(field) not in self._named and not _adds_to_prompt(field, row.peek(field)):
                continue
            if is_blank(value := row.get(field)):
                continue
            self._left_out.prompt_fields[fold(field)] = None
            if is_chat(value):
                turns += (
                    turn._replace(learned=turn.role != "assistant") for turn in self.turns(value, field)
                )
            else:
                listed = field in INPUT_FIELDS[1:] and is_alternating(value)  # as a table's cell holds a list
                texts.append(_as_text(parsed(value) if listed else value, field))
        return turns, texts

    def _preferred(self, row: Record, layout: Layout) -> list[Content]:
        """The chosen chat and the rejected one. With one field only, the chosen answer ends the messages."""
        sides, prompt = [self._answer(row, field) for field in layout.fields], list[Turn]()
        sides = [(len(side) == 1 and transcript_turns(side[0].text)) or side for side in sides]
        named = names_in(self._keys.prompt_field)
        names_the_prompt = self._named.intersection((*PROMPT_FIELDS, *MESSAGE_FIELDS))
        if chat := self._keys.messages_field or (not names_the_prompt and row.find(*MESSAGE_FIELDS)):
            prompt = self._after(row, named or CONTEXT_FIELDS, self.turns(row.get(chat), chat))
            if prompt and prompt[-1].role == "assistant" and (len(sides) == 1 or prompt[-1:] in sides):
                prompt, sides = prompt[:-1], [prompt[-1:], *sides][-2:]
        if len(sides) == 1:
            raise ValueError(f"it has no chosen answer beside its field {layout.fields[0]}")
        if all(
            side and side[0].role != "assistant" for side in sides
        ):  # whole chats, which repeat any prompt
            if not prompt and is_chat(asked := row.take(*PROMPT_FIELDS)):
                prompt = self.turns(asked, "prompt")
            row.take(*PROMPT_FIELDS)
            system = [turn for turn in prompt[:1] if turn.role == "system"]
            chats = (side if side[0].role == "system" else system + side for side in sides)
            return [self._after(row, named or CONTEXT_FIELDS, turns) for turns in chats]
        if not prompt and (field := next(iter(named), None) or prompt_of_pair(row)):
            prompt = self._prompt(row, field, named[1:] if named else [f for f in INPUT_FIELDS if f != field])
            if len(prompt) == 1 and (told := transcript_turns(prompt[0].text)) and told[-1].is_empty:
                prompt = told[:-1]
            prompt = self._history(row) + prompt
        if not prompt:  # two texts that begin alike
            return [side[0].text if len(side) == 1 else side for side in sides]
        return [_followed(prompt, side) for side in sides]

    def _history(self, row: Record) -> list[Turn]:
        """Alpaca's earlier exchanges."""
        if not row.has("history") or row.was_read("history"):
            return []
        history = parsed(row.peek("history"))
        if not (is_blank(history) or is_chat(history) or is_exchanges(history)):
            return []
        row.take("history")
        return [] if is_blank(history) else self.turns(history, "history")

    def _answer(self, row: Record, field: str) -> list[Turn]:
        if is_chat(value := row.get(field)):
            return self.turns(value, field)
        if fold(field) in ("answers", *REPLY_FIELDS):
            value = self._best_answer(parsed(value))
        elif isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
            value = value[0]
        if isinstance(value, dict) or (isinstance(value, list) and value and isinstance(value[0], dict)):
            self._notice("JSON", "An answer that is an object is learned as JSON")
            value = as_json(value)
        turn = Turn("assistant", text_in(value, field))
        if (name := row.find(*REASONING_FIELDS)) and name not in self._named:
            turn = turn._replace(reasoning=text_in(row.take(name), name))
        if name := row.find("tool_calls"):
            turn = turn._replace(calls=read_calls(row.take(name), name, self.tools))
        return [turn]

    def _best_answer(self, answers: Any) -> Any:
        """Of several that would each do, as SQuAD lists them."""
        listed = answers["text"] if isinstance(answers, dict) and "text" in answers else answers
        if not isinstance(listed, list):
            return listed
        records = [Record(item if isinstance(item, dict) else {"text": item}) for item in listed]
        fields = ("text", "answer", "body", "content")
        if not all(any(map(record.has, fields)) for record in records):
            return answers
        if len({str(record.take(*fields)) for record in records}) > 1:
            self._notice("answers", "Of several answers to a question, the best or else the first is learned")
        return best_of(records)[0].take(*fields) if records else ""


def _as_text(value: Any, field: str) -> str:
    """A list of texts has one on each line, and anything else that is nested is JSON."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return text_in("\n".join(value), field)
    return text_in(as_json(value) if isinstance(value, list | dict) else value, field)


def _are_among(turns: list[Turn], *values: Any) -> bool:
    """Whether any of them is in a turn's text."""
    return any(text_in(str(value), "").strip() in turn.text for value in values for turn in turns)


def _adds_to_prompt(field: str, value: Any) -> bool:
    """An API's `options` and `context` hold settings and ids."""
    if (
        not isinstance(structure := parsed(value), list | dict)
        or field in ("input", "choices")
        or is_chat(value)
    ):
        return True
    items = structure.values() if isinstance(structure, dict) and field == "options" else as_list(structure)
    return all(isinstance(item, str) for item in items) or any(
        is_prose(key, text) for key, text in strings_in(field, structure)
    )


def _followed(prompt: list[Turn], answer: list[Turn]) -> list[Turn]:
    """The answers inside a prompt are its context. Some sets repeat the prompt at the start of the answer."""
    if len(prompt) == len(answer) == 1:
        return prompt + answer
    asked = {turn.text for turn in prompt}
    if any(turn.role == "user" and turn.text in asked for turn in answer[:2]):
        return answer
    return [turn._replace(learned=turn.role != "assistant") for turn in prompt] + answer

"""What one row says, in each layout: the turns of its conversations, or its text."""

from collections.abc import Sequence
from typing import Any

from gptlab.data.chat.branches import REPLY_FIELDS, best_chats, best_of, chatgpt_turns, kept_messages
from gptlab.data.chat.conversations import Turn, as_context, without
from gptlab.data.chat.json_answers import JsonAnswers
from gptlab.data.chat.layout_detection import (
    INPUT_FIELDS,
    MESSAGE_FIELDS,
    WHOLE_ROW,
    Layout,
    prompt_extras,
    prompt_of_pair,
)
from gptlab.data.chat.named_fields import NamedFields
from gptlab.data.chat.ratings import transcript_turns
from gptlab.data.chat.records import Record, as_json, parsed, text_in
from gptlab.data.chat.tool_calls import read_calls, read_tools
from gptlab.data.chat.turns import (
    ANSWER_FIELDS,
    CLEAR_PROMPT_FIELDS,
    CONTEXT_FIELDS,
    PROMPT_FIELDS,
    REASONING_FIELDS,
    SYSTEM_FIELDS,
    TurnReader,
    is_alternating,
    is_chat,
    is_exchanges,
)
from gptlab.data.readers import Tally
from gptlab.data.readers.fields import as_list, fold, is_blank
from gptlab.data.readers.prose import is_prose, strings_in

Content = list[Turn] | str  # a conversation's turns, or a plain text


class ContentReader(TurnReader):
    """Reads the rows of one table. Training and generation share it, so both find the same prompts."""

    dropped: frozenset[str]

    def __init__(
        self,
        table_name: str,
        sample: Sequence[dict[str, Any]],
        named: NamedFields,
        default_system: str | None,
        dropped: frozenset[str],
        tally: Tally,
    ) -> None:
        super().__init__(tally, dropped)
        self.table_name, self.named = table_name, named
        self.place = ""  # of the row that is being read
        self.prompt_fields: dict[str, None] = {}  # the folded names that some row's prompt was read from
        self.json_answers = JsonAnswers(named.answer, sample) if len(named.answer) > 1 else None
        self._default_system = default_system
        self._named_folded = set(map(fold, (*named.prompt, *named.answer)))

    def notice(self, topic: str, text: str) -> None:
        self.tally.notices.setdefault(topic, f"{text}, as in {self.table_name}, {self.place}.")

    def contents(self, row: Record, layout: Layout) -> Sequence[Content]:
        """Most rows give one. A tree gives one for each branch, and a preference pair gives both sides."""
        self.unread, self.tools = [], []
        name = row.find("tools", "functions")
        if name and layout.kind != "text" and not self.named.in_json_answer(name):
            self.tools = read_tools(row.take(name), name, self.tally)
        match layout.kind:
            case "text":
                return [self._plain_text(row, layout.fields)]
            case "chat":
                return [self._chat(row, layout)]
            case "turn rows":
                turns = self.turns(row.get("turns"), "turns", nested=False)
                return [self._with_context(row, CONTEXT_FIELDS, turns)]
            case "ChatGPT":
                return [chatgpt_turns(row, self)]
            case "tree":
                return best_chats(self._tree_root(row, layout.fields[0]), self)
            case "pairs":
                prompt_field, answer_field, *_ = layout.fields
                prompt = self._prompt(row, prompt_field, layout.extras)
                return [self._history(row) + _followed_by(prompt, self.answer(row, answer_field))]
            case "preferences":
                return self._preference_pair(row, layout)

    def completed(self, turns: list[Turn], row: Record) -> list[Turn]:
        """The turns with the row's or the default system prompt, and without what `finetune.drop` names."""
        if not any(turn.role == "system" and turn.text for turn in turns):
            name = row.find(*SYSTEM_FIELDS)
            if name and name not in self._named_folded:
                system = row.take(name)
                if not isinstance(system, dict):  # Gemini's system prompt is an object with parts
                    system = {"content": system}
                turns = self.turn(Record(system | {"role": "system"}), name) + turns
            elif self._default_system is not None:
                turns = [Turn("system", text_in(self._default_system, "finetune.system")), *turns]
        return without(turns, self.dropped) if self.dropped else turns

    def _plain_text(self, row: Record, fields: Sequence[str]) -> str:
        to_text = _as_text if self.named.text else text_in
        parts = [to_text(row.get(field), field) for field in fields]
        return parts[0] if len(parts) == 1 else "\n\n".join(filter(str.strip, parts))

    def _tree_root(self, row: Record, field: str) -> Record:
        if field == WHOLE_ROW:
            return row
        if not isinstance(root := parsed(row.get(field)), dict):
            raise ValueError(f"its field {field} is not a turn with replies")
        return Record(root, self.dropped)

    def _chat(self, row: Record, layout: Layout) -> list[Turn]:
        """A chat's last question or last answer may stand in a field beside its list of turns."""
        field = layout.fields[0]
        turns = self.turns(kept_messages(row.get(field), row, self.tally), field)
        ends_with_answer = bool(turns) and turns[-1].role == "assistant"
        answer_field = row.find(*ANSWER_FIELDS)
        if self.named.answer and not (self.named.messages and ends_with_answer):
            turns = _followed_by(turns, self.answer(row, self.named.answer[0]))
        elif turns and not ends_with_answer and answer_field:
            turns += self.answer(row, answer_field)
        elif question_field := row.find(*CLEAR_PROMPT_FIELDS):
            question = row.peek(question_field)
            if all(turn.role != "user" for turn in turns):
                turns = self._with_context(row, [question_field], turns)
            elif (
                answer_field
                and isinstance(question, str)
                and not _any_is_among(turns, question, row.peek(answer_field))
            ):
                prompt = turns + self._prompt(row, question_field, ())
                turns = _followed_by(prompt, self.answer(row, answer_field))
        return self._with_context(row, layout.extras, turns)

    def _with_context(self, row: Record, fields: Sequence[str], turns: list[Turn]) -> list[Turn]:
        """The chat with these fields' contents before its first question, unless it holds them already."""
        earlier_turns, texts = self._extras(row, fields)
        if not (earlier_turns or texts):
            return turns
        chat_text = "\n".join(turn.text for turn in turns)
        if texts := [text for text in texts if text.strip() not in chat_text]:
            start = next((index for index, turn in enumerate(turns) if turn.role != "system"), len(turns))
            if start < len(turns) and turns[start].role == "user":
                texts.append(turns.pop(start).text)
            turns.insert(start, Turn("user", "\n\n".join(texts)))
        if all(turn.text in chat_text for turn in earlier_turns):
            return turns
        return earlier_turns + turns

    def _prompt(self, row: Record, field: str, extras: Sequence[str]) -> list[Turn]:
        self.prompt_fields[fold(field)] = None
        cell = row.get(field)
        if is_chat(cell):
            return self._with_context(row, extras, self.turns(cell, field))
        may_be_nested = fold(field) in self._named_folded or fold(field) in CONTEXT_FIELDS
        text = _as_text(cell, field) if may_be_nested else text_in(cell, field)
        earlier_turns, extra_texts = self._extras(row, extras)
        question = Turn("user", "\n\n".join(filter(str.strip, [text, *extra_texts])))
        if earlier_turns:
            last = earlier_turns[-1]
            if last.role == "user" and last.text.strip() == question.text.strip():
                earlier_turns.pop()
        return [*earlier_turns, question]

    def _extras(self, row: Record, fields: Sequence[str]) -> tuple[list[Turn], list[str]]:
        """What these fields add to a prompt: earlier turns, which are not learned, and texts."""
        turns: list[Turn] = []
        texts: list[str] = []
        for field in fields:
            if fold(field) not in self._named_folded and not _adds_to_prompt(field, row.peek(field)):
                continue
            if is_blank(value := row.get(field)):
                continue
            self.prompt_fields[fold(field)] = None
            if is_chat(value):
                turns += as_context(self.turns(value, field))
            elif field != "input" and field in INPUT_FIELDS and is_alternating(value):
                texts.append(_as_text(parsed(value), field))  # a list of texts, which a CSV holds as a string
            else:
                texts.append(_as_text(value, field))
        return turns, texts

    def _preference_pair(self, row: Record, layout: Layout) -> list[Content]:
        """The chosen chat and the rejected one. With one field only, the chosen answer ends the chat."""
        sides = [self._side(row, field) for field in layout.fields]
        context_fields = self.named.prompt or CONTEXT_FIELDS
        prompt: list[Turn] = []
        chat_field = self.named.messages
        if not (chat_field or self._named_folded.intersection((*PROMPT_FIELDS, *MESSAGE_FIELDS))):
            chat_field = row.find(*MESSAGE_FIELDS)
        if chat_field:
            prompt = self._with_context(row, context_fields, self.turns(row.get(chat_field), chat_field))
            if prompt and prompt[-1].role == "assistant":
                if len(sides) == 1:
                    sides.insert(0, [prompt.pop()])
                elif [prompt[-1]] in sides:
                    prompt.pop()
        if len(sides) == 1:
            raise ValueError(f"it has no chosen answer beside its field {layout.fields[0]}")
        if all(side and side[0].role != "assistant" for side in sides):
            return [
                self._with_context(row, context_fields, chat)
                for chat in self._whole_chats(row, prompt, sides)
            ]
        prompt = prompt or self._prompt_of_pair(row)
        if not prompt:  # two plain texts that begin alike
            return [side[0].text if len(side) == 1 else side for side in sides]
        return [_followed_by(prompt, side) for side in sides]

    def _side(self, row: Record, field: str) -> list[Turn]:
        """One side of a preference pair: an answer, a chat, or a chat written out as one text."""
        turns = self.answer(row, field)
        if len(turns) == 1:
            return transcript_turns(turns[0].text) or turns
        return turns

    def _whole_chats(self, row: Record, prompt: list[Turn], sides: list[list[Turn]]) -> list[list[Turn]]:
        """Sides that are whole chats repeat the row's prompt, so only its system turn is added to them."""
        prompt_cell = row.take(*PROMPT_FIELDS)
        if not prompt and is_chat(prompt_cell):
            prompt = self.turns(prompt_cell, "prompt")
        system = [turn for turn in prompt[:1] if turn.role == "system"]
        return [side if side[0].role == "system" else system + side for side in sides]

    def _prompt_of_pair(self, row: Record) -> list[Turn]:
        field = self.named.prompt[0] if self.named.prompt else prompt_of_pair(row)
        if not field:
            return []
        prompt = self._prompt(row, field, prompt_extras(field, self.named))
        if len(prompt) == 1:
            transcript = transcript_turns(prompt[0].text)
            if transcript and transcript[-1].is_empty:  # it ends with "Assistant:"
                prompt = transcript[:-1]
        return self._history(row) + prompt

    def _history(self, row: Record) -> list[Turn]:
        """The earlier exchanges, which Alpaca's layout keeps in a field `history`."""
        if not row.has("history") or row.was_read("history"):
            return []
        history = parsed(row.peek("history"))
        if not (is_blank(history) or is_chat(history) or is_exchanges(history)):
            return []
        row.take("history")
        return [] if is_blank(history) else self.turns(history, "history")

    def answer(self, row: Record, field: str) -> list[Turn]:
        """The answer in that field. If it is the first of several answer fields, their JSON object."""
        if self.json_answers and field == self.named.answer[0]:
            text = self.json_answers.of_row(row)
        elif is_chat(value := row.get(field)):
            return self.turns(value, field)
        else:
            text = self._answer_text(value, field)
        turn = Turn("assistant", text)
        if (name := row.find(*REASONING_FIELDS)) and name not in self._named_folded:
            turn = turn._replace(reasoning=text_in(row.take(name), name))
        if (name := row.find("tool_calls")) and not self.named.in_json_answer(name):
            turn = turn._replace(calls=read_calls(row.take(name), name, self.tools))
        return [turn]

    def _answer_text(self, value: Any, field: str) -> str:
        if fold(field) in ("answers", *REPLY_FIELDS):
            value = self._best_answer(parsed(value))
        elif isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
            value = value[0]
        if isinstance(value, dict) or (isinstance(value, list) and value and isinstance(value[0], dict)):
            self.notice("JSON", "An answer that is an object is learned as JSON")
            value = as_json(value)
        return text_in(value, field)

    def _best_answer(self, answers: Any) -> Any:
        """One of several answers that would each do, as SQuAD lists them."""
        listed = answers["text"] if isinstance(answers, dict) and "text" in answers else answers
        if not isinstance(listed, list):
            return listed
        records = [Record(item if isinstance(item, dict) else {"text": item}) for item in listed]
        fields = ("text", "answer", "body", "content")
        if not all(any(map(record.has, fields)) for record in records):
            return answers
        if len({str(record.take(*fields)) for record in records}) > 1:
            self.notice("answers", "Of several answers to a question, the best or else the first is learned")
        return best_of(records)[0].take(*fields) if records else ""


def with_inner_prompt(value: dict[str, Any], layout: Layout) -> dict[str, Any]:
    """OpenAI's preference rows keep their messages and tools inside an object, `input`. Lift those out."""
    if layout.kind != "preferences" or not isinstance(value.get("input"), dict):
        return value
    return {key: cell for key, cell in value.items() if key != "input"} | value["input"]


def _as_text(value: Any, field: str) -> str:
    """A list of texts becomes one text on each line, and any other nested value becomes JSON."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return text_in("\n".join(value), field)
    return text_in(as_json(value) if isinstance(value, list | dict) else value, field)


def _any_is_among(turns: list[Turn], *values: Any) -> bool:
    """Whether any of the values is in the text of one of the turns."""
    return any(text_in(str(value), "").strip() in turn.text for value in values for turn in turns)


def _adds_to_prompt(field: str, value: Any) -> bool:
    """In an API's log, `options` and `context` hold settings and ids, which are no part of the prompt."""
    nested = parsed(value)
    if not isinstance(nested, list | dict) or field in ("input", "choices") or is_chat(value):
        return True
    items = nested.values() if isinstance(nested, dict) and field == "options" else as_list(nested)
    if all(isinstance(item, str) for item in items):
        return True
    return any(is_prose(key, text) for key, text in strings_in(field, nested))


def _followed_by(prompt: list[Turn], answer: list[Turn]) -> list[Turn]:
    """Answers inside the prompt become context. Some data sets repeat the prompt at the answer's start."""
    if len(prompt) == len(answer) == 1:
        return prompt + answer
    prompt_texts = {turn.text for turn in prompt}
    if any(turn.role == "user" and turn.text in prompt_texts for turn in answer[:2]):
        return answer
    return as_context(prompt) + answer

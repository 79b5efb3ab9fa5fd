"""A row's list of tools and its calls, as any API writes them.

A table of typed columns gives each object a null for every key of any other, and that padding stays when the
table is saved as JSON. So a null counts only where the tool's schema allows one, or inside a string of JSON.
"""

from collections.abc import Iterator
from typing import Any

from gptlab.data.chat.conversations import Call, Tools
from gptlab.data.chat.records import Record, parsed, text_in
from gptlab.data.readers import Tally
from gptlab.data.readers.fields import as_list, note_unused

_SCHEMA_FIELDS = ("input_schema", "parametersJsonSchema", "parameters_json_schema")


def read_calls(value: Any, path: str, tools: Tools) -> tuple[Call, ...]:
    calls = []
    for item in map(parsed, as_list(parsed(value))):
        outer = Record(item if isinstance(item, dict) else {})
        function = parsed(outer.take("function"))
        call = Record(function) if isinstance(function, dict) else outer
        if not isinstance(name := call.take("name"), str):
            raise ValueError(f"its field {path} is not a call with a name and arguments")
        given = call.take("arguments", "parameters", "input", "args")
        if not isinstance(arguments := parsed(given) or {}, dict):
            raise ValueError(f"the arguments in its field {path} are not a JSON object")
        if not isinstance(given, str) and not isinstance(value, str):
            schemas = {
                str(tool["function"].get("name")): tool["function"].get("parameters") for tool in tools
            }
            arguments = _unpadded(arguments, schemas.get(name))
        calls.append(Call(name, _composed(arguments), str(outer.take("call_id", "id", "tooluseid") or "")))
    return tuple(calls)


def read_tools(value: Any, field: str, tally: Tally) -> Tools:
    """The row's tools, each wrapped as OpenAI wraps a function, which is what templates expect."""
    tools = []
    for declared in _declarations(value):
        if not isinstance(tool := _composed(_unpadded_schema(declared)), dict):
            raise ValueError(f"its field {field} is not a list of JSON schemas")
        if isinstance(function := tool.get("function"), dict):
            note_unused(tool, ("type", "function"), tally, f"{field}.")
        else:
            function = {"parameters" if key in _SCHEMA_FIELDS else key: part for key, part in tool.items()}
            function.pop("type", None)
        # Many templates print it as JSON, so its keys go in the order in which programs send them.
        usual = {key: function[key] for key in ("name", "description", "parameters") if key in function}
        if usual:
            tools.append({"type": "function", "function": usual | function})
        else:  # one that the API runs itself, such as Gemini's search
            tally.not_read(f"{field}.{tool.get('type') or next(iter(tool), '')}")
    return tools


def _declarations(value: Any) -> Iterator[Any]:
    """Each tool's declaration. Gemini's lie one level down."""
    for tool in map(parsed, as_list(parsed(value))):
        record = Record(tool if isinstance(tool, dict) else {})
        yield from record.take("functiondeclarations", "function_declarations") or [tool]


def _allows_null(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    choices = as_list(schema.get("anyOf") or schema.get("oneOf"))
    return (
        bool(schema.get("nullable"))
        or "null" in as_list(schema.get("type"))
        or any(map(_allows_null, choices))
    )


def _unpadded(value: Any, schema: Any) -> Any:
    """A call's arguments without the nulls that their schema does not allow."""
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, list | tuple):
        return [_unpadded(item, schema.get("items")) for item in value]
    if not isinstance(value, dict):
        return value
    properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    return {
        key: _unpadded(argument, properties.get(key))
        for key, argument in value.items()
        if argument is not None or _allows_null(properties.get(key))
    }


def _unpadded_schema(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_unpadded_schema, value))
    if not isinstance(value, dict):
        return value
    return {
        key: _unpadded_schema(part)
        for key, part in value.items()
        if part is not None or (key == "default" and _allows_null(value))
    }


def _composed(value: Any) -> Any:
    """The value with every string in it normalised, as all other text is."""
    if isinstance(value, dict):
        return {key: _composed(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_composed, value))
    return text_in(value, "") if isinstance(value, str) else value

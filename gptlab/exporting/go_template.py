"""A chat template's frames, written as the Go template that Ollama reads."""

import re

from gptlab.data.chat.conversations import END_THINK, THINK
from gptlab.exporting.frame import TOOLS_MARK, Frame, Gap, Kind, Listing, shared_start

# Go's templates have no function that trims.
_FROM_START = "{{ range len . }}{{ if and $t (le (index $t 0) 32) }}{{ $t = slice $t 1 }}{{ end }}{{ end }}"
_FROM_END = (
    "{{ $end := 0 }}{{ $seen := false }}{{ range $at := len $t }}{{ if $seen }}{{ $end = $at }}{{ end }}"
    "{{ $seen = gt (index $t $at) 32 }}{{ end }}{{ if not $seen }}{{ $t = slice $t 0 $end }}{{ end }}"
)
_TRIMS = {"trim": _FROM_START + _FROM_END, "trim_start": _FROM_START, "trim_end": _FROM_END}
# Go writes JSON with no spaces, and escapes <, > and &. This rewrites it a byte at a time, as Python has it.
_RESPACE = r"""
  {{- $text := . }}{{ $skip := "" }}{{ $quoted := false }}{{ $line := NEW_LINE }}
  {{- range $at := len $text }}{{ $rest := slice $text $at }}{{ $byte := slice $rest 0 1 }}
    {{- $two := printf "%.2s" $rest }}{{ $six := printf "%.6s" $rest }}
    {{- if $skip }}{{ $skip = slice $skip 1 }}
    {{- else if eq $six "\\u003c" }}<{{ $skip = "....." }}
    {{- else if eq $six "\\u003e" }}>{{ $skip = "....." }}
    {{- else if eq $six "\\u0026" }}&{{ $skip = "....." }}
    {{- else if or (eq $byte "\\") (eq $two "{}" "[]") }}{{ $two }}{{ $skip = "." }}
    {{- else if eq $byte "\x22" }}{{ QUOTE }}{{ $quoted = not $quoted }}
    {{- else if $quoted }}{{ $byte }}
    {{- else if eq $byte ":" }}{{ ": " }}
    {{- else if eq $byte "," }},{{ or $line " " }}
    {{- else if eq $byte "{" "[" }}{{ $line = print $line INDENT }}{{ $byte }}{{ $line }}
    {{- else if eq $byte "}" "]" }}{{ $line = print (slice $line 0 (len NEW_LINE)) (slice $line (len (print NEW_LINE INDENT))) }}
      {{- $line }}{{ $byte }}
    {{- else }}{{ $byte }}{{ end }}
  {{- end }}"""  # noqa: E501
# Ollama sorts a tool's parameters by name, but `required` keeps its order, which is mostly the original one.
_TOOL = r"""
  {{- $schema := .Function.Parameters }}{{ $listed := "" }}
  {{- range $name := $schema.Required }}
    {{- $listed = printf "%s,%s:%s" $listed (json $name) (json (index $schema.Properties $name)) }}
  {{- end }}
  {{- range $name, $property := $schema.Properties }}{{ $optional := true }}
    {{- range $schema.Required }}{{ if eq . $name }}{{ $optional = false }}{{ end }}{{ end }}
    {{- if $optional }}{{ $listed = printf "%s,%s:%s" $listed (json $name) (json $property) }}{{ end }}
  {{- end }}{{ if $listed }}{{ $listed = slice $listed 1 }}{{ end }}
  {{- $body := printf `"type":%s,"properties":{%s}` (json $schema.Type) $listed }}
  {{- with $schema.Required }}{{ $body = printf `%s,"required":%s` $body (json .) }}{{ end }}
  {{- with $schema.Defs }}{{ $body = printf `%s,"$defs":%s` $body (json .) }}{{ end }}
  {{- $about := printf `"name":%s` (json .Function.Name) }}
  {{- with .Function.Description }}{{ $about = printf `%s,"description":%s` $about (json .) }}{{ end }}
  {{- template "listed" printf `{"type":"function","function":{%s,"parameters":{%s}}}` $about $body }}"""


def go_template(
    frame: Frame, with_tools: Frame | None, *, start_token: str, default_system: str, thinks: bool
) -> str:
    """The template leaves out `start_token`, which Ollama adds by itself."""
    lines = [f'{{{{- $system := or .System {literal(default_system)} }}}}{{{{ $last := "start" }}}}']
    # Ollama finds the tags round reasoning and calls by reading the template, so these lines need never run.
    if thinks:
        tags = f"{THINK}{{{{ .Thinking }}}}{END_THINK}"
        lines.append("{{- if false }}{{ range .Messages }}" + tags + "{{ end }}{{ end }}")
    definitions = {name: "{{ $t := . }}" + steps + "{{ $t }}" for name, steps in _TRIMS.items()}
    if with_tools and with_tools.listing:
        lines.append("{{- if false }}{{ if .ToolCalls }}" + _call_tag(with_tools) + "{{ end }}{{ end }}")
        lines += ["{{- if .Tools }}", *_turns(with_tools, start_token), "{{- else }}"]
        lines += [*_turns(frame, start_token), "{{- end }}"]
        definitions |= {
            "tool": _TOOL,
            "listed": _respacing(with_tools.listing),
            "spaced": _respacing(Listing()),
        }
    else:
        lines += _turns(frame, start_token)
    body = "\n".join(lines)
    used = [name for name in definitions if name == "listed" or f'template "{name}"' in body]
    return "".join(f'{{{{- define "{name}" }}}}{definitions[name]}{{{{ end }}}}\n' for name in used) + body


def _turns(frame: Frame, start_token: str) -> list[str]:
    def part(kind: Kind, action: str, value: str | None = None) -> str:
        """Go code that prints the gap which suits the previous part, and then the part itself.

        `action` prints the part. If the template strips the part, `value` is trimmed and printed instead.
        """
        if not (gaps := frame.gaps.get(kind)):
            return ""
        cases = {}
        for last, gap in gaps.items():
            text = gap.text.removeprefix(start_token) if last == "start" else gap.text
            cases[last] = _printed(text, frame.listing) + _trimmed(gap, action, value)
        usual, *_ = cases.values()
        others = [
            f'if eq $last "{last}" }}}}{case}{{{{ else' for last, case in cases.items() if case != usual
        ]
        chosen = f"{{{{ {' '.join(others)} }}}}{usual}{{{{ end }}}}" if others else usual
        return f'{chosen}{{{{ $last = "{kind}" }}}}'

    def text(kind: Kind, value: str = ".Content") -> str:
        return part(kind, f"{{{{ {value} }}}}", value)

    system_is_due = "(eq (len (slice $.Messages $at)) 1)" if frame.system_is_last else '(eq $last "start")'
    lines = ["{{- range $at, $message := .Messages }}", '  {{- if eq .Role "system" }}']
    question = text("question")
    if frame.tools_are_last:
        finding = '{{ range $at, $message := .Messages }}{{ if eq .Role "user" }}{{ $newest = $at }}{{ end }}'
        lines.insert(0, "{{- $newest := 0 }}" + finding + "{{ end }}")
        question = "{{ if lt $at $newest }}" + text("earlier") + "{{ else }}" + question + "{{ end }}"
    if frame.listing:
        result = (
            part("result", '{{ template "spaced" json .Content }}')
            if frame.quotes_results
            else text("result")
        )
        lines += [
            '  {{- else if eq .Role "tool" }}' + result,
            "  {{- else if .ToolCalls }}{{ if .Content }}" + text("remark") + "{{ end }}",
            "    {{- range .ToolCalls }}" + text("name", ".Function.Name"),
            '      {{- "" }}' + part("arguments", '{{ template "spaced" json .Function.Arguments }}'),
            "    {{- end }}",
        ]
    return [
        *lines,
        '  {{- else if eq .Role "assistant" }}' + text("answer"),
        "  {{- else }}",
        f"    {{{{- if and $system {system_is_due} }}}}" + text("system", "$system"),
        "    {{- end }}" + question,
        "  {{- end }}",
        "{{- end }}",
        '{{- if eq $last "question" "result" }}' + part("end", "") + "{{ end }}",
    ]


def _trimmed(gap: Gap, action: str, value: str | None) -> str:
    if value and gap.trims_start and gap.trims_end:
        trim = "trim"
    elif value and gap.trims_start:
        trim = "trim_start"
    elif value and gap.trims_end:
        trim = "trim_end"
    else:
        return action
    return f'{{{{ template "{trim}" {value} }}}}'


def _call_tag(frame: Frame) -> str:
    """What the model writes before a call's JSON. With none, Ollama looks for the JSON itself."""
    before_call, before_answer = (next(iter(frame.gaps[kind].values())).text for kind in ("name", "answer"))
    shared = shared_start(before_call, before_answer)
    tag = before_call.removeprefix(shared).partition("{")[0].strip()
    return tag if re.fullmatch(r"[ !#-~]*", tag) else ""


def _respacing(listing: Listing) -> str:
    new_line, indent = ("\n", " " * listing.indent) if listing.indent else ("", "")
    values = {"NEW_LINE": new_line, "INDENT": indent, "QUOTE": listing.quote}
    return re.sub("|".join(values), lambda name: literal(values[name[0]]), _RESPACE)


def literal(text: str) -> str:
    """A Go string literal, escaped so that no text can be read as template or Modelfile syntax."""
    escapes = {"\n": r"\n", "\\": r"\\", '"': r"\x22"}
    escaped = (escapes.get(char) or (char if " " <= char <= "~" else rf"\U{ord(char):08x}") for char in text)
    return f'"{"".join(escaped)}"'


def _printed(text: str, listing: Listing | None) -> str:
    if listing and TOOLS_MARK in text:
        before, _, after = text.rpartition(TOOLS_MARK)
        separator = "{{ if $number }}" + _printed(listing.separator, None) + "{{ end }}"
        tools = "{{ range $number, $tool := $.Tools }}" + separator + '{{ template "tool" $tool }}{{ end }}'
        return _printed(before, None) + tools + _printed(after, None)
    return f"{{{{ {literal(text)} }}}}" if text else ""

"""Shell completion of verbs, keys and values. Where nothing is offered, the shell completes a path."""

import shlex
from collections.abc import Iterable
from contextlib import suppress
from glob import glob
from itertools import pairwise

from gptlab.config.compose import CONF_DIR, Verb
from gptlab.config.options import choices, keys
from gptlab.errors import UserError
from gptlab.files import user_path
from gptlab.places import user_conf_dir

_BASH = """\
_gptlab() {
  local IFS=$'\\n' line="${COMP_LINE:0:COMP_POINT}"
  COMPREPLY=($(gptlab completion --line "$line" 2>/dev/null))
  # Bash ends a word at the equals sign, so only the value is replaced.
  [[ ${line##* } == *=* && $COMP_WORDBREAKS == *=* ]] && COMPREPLY=("${COMPREPLY[@]#*=}")
  [[ ${COMPREPLY[0]} == *= ]] && compopt -o nospace 2>/dev/null
  return 0
}
complete -o default -F _gptlab gptlab
"""
_ZSH = """\
_gptlab() {
  local -a found=(${(f)"$(gptlab completion --line "${(j: :)words[1,CURRENT]}" 2>/dev/null)"})
  if (( $#found )); then
    compadd -S '' -- ${(M)found:#*=}
    compadd -- ${found:#*=}
  else
    compset -P '*='
    _files
  fi
}
compdef _gptlab gptlab
"""
_FISH = "complete -c gptlab -a '(gptlab completion --line (commandline -cp) 2>/dev/null)'\n"
SCRIPTS = {"bash": _BASH, "zsh": _ZSH, "fish": _FISH}


def script_for(shell: str) -> str:
    if shell not in SCRIPTS:
        raise UserError('Name bash, zsh or fish, as in: eval "$(gptlab completion bash)"')
    return SCRIPTS[shell]


def complete(line: str, verbs: Iterable[Verb]) -> list[str]:
    """What the last word of a command line could become."""
    by_name, words = {verb.name: verb for verb in verbs}, line.split()
    with suppress(ValueError):  # a quote is still open
        words = shlex.split(line)
    *before, last = [*words, ""] if line.endswith(" ") or not words else words
    if len(before) < 2:
        return [name for name in by_name if name.startswith(last)]
    if (verb := by_name.get(before[1])) is None or before[-1] in ("--config-dir", "-cd"):
        return []
    fields, (key, equals, _) = dict(keys(verb.schema)), last.partition("=")
    if not equals:
        offered = [*(f"{name}=" for name in (*verb.groups, *fields)), "--help", "--cfg", "--config-dir", "-m"]
    elif key in verb.groups:
        folders = (user_path(word) for flag, word in pairwise(before) if flag in ("--config-dir", "-cd"))
        # Unlike Path.glob, this passes over a folder that cannot be read.
        found = (glob("*.yaml", root_dir=top / key) for top in (CONF_DIR, user_conf_dir(), *folders))  # noqa: PTH207
        offered = sorted({f"{key}={name.removesuffix('.yaml')}" for names in found for name in names})
    else:
        offered = [f"{key}={value}" for value in (choices(fields[key]) if key in fields else ())]
    shown = (word for word in offered if word.isprintable() and (last or word[0] != "-"))
    return [word for word in shown if word.startswith(last)]

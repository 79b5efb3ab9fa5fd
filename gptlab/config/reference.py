"""Write `docs/config.md` from the schemas."""

import sys

from gptlab.config.compose import BENCH, CONF_DIR, FINETUNE, TRAIN, VERBS, Verb
from gptlab.config.options import describe, keys, rule_of, show

_OPENING = """\
# Config reference

`make docs` writes this page from `gptlab/config/schema.py`. The command line overrides a [job file](jobs.md),
which overrides an `experiment` file, then the other groups' files, then the defaults below. The plan settles
each `auto`, and `plan.json` gives its reason. `finetune`, `prepare` and `diagnose` take the keys under
`train`. `evaluate` and `generate` take its `gpu` keys, and its `data` and `finetune` keys for reading a file.
"""


def render() -> str:
    lines = [_OPENING, "## Groups\n", "| group | choices |", "|---|---|"]
    for group in TRAIN.groups:
        choices = sorted(path.stem for path in (CONF_DIR / group).glob("*.yaml"))
        lines.append(f"| `{group}` | {', '.join(f'`{choice}`' for choice in choices)} |")
    for verb in VERBS:
        if verb is FINETUNE:
            continue
        lines.append(f"\n## `{verb.name}`")
        tables: dict[str, list[str]] = {}  # only `train` has enough keys for a table of each section
        for key, field in keys(verb.schema):
            if not _is_listed_under_train(verb, key):
                section = key.split(".")[0] if "." in key and verb is TRAIN else ""
                default = "{}" if field.type is dict else show(field.default) or '""'
                row = f"| `{key}` | `{default}` | {describe(field)} | {rule_of(field).doc} |"
                tables.setdefault(section, []).append(row)
        for rows in tables.values():
            lines += ["\n| key | default | values | meaning |", "|---|---|---|---|", *rows]
    return "\n".join(lines) + "\n"


def _is_listed_under_train(verb: Verb, key: str) -> bool:
    if verb in (TRAIN, BENCH):
        return False
    if issubclass(verb.schema, TRAIN.schema):
        return key in dict(keys(TRAIN.schema))
    return key.startswith(("gpu.", "data.", "finetune."))


if __name__ == "__main__":
    sys.stdout.buffer.write(render().encode("utf-8"))

"""Write `docs/config.md` from the schemas."""

import sys

from gptlab.config.compose import (
    BENCH,
    CONF_DIR,
    DIAGNOSE,
    EVALUATE,
    EXPORT,
    GENERATE,
    PREPARE,
    REPORT,
    TRAIN,
    Verb,
)
from gptlab.config.options import describe, keys, show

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
    verbs: list[Verb] = [TRAIN, PREPARE, DIAGNOSE, GENERATE, EVALUATE, EXPORT, REPORT, BENCH]
    for verb in verbs:
        lines.append(f"\n## `{verb.name}`")
        sections: dict[str, list[str]] = {}
        for key, field in keys(verb.schema):
            section = key.split(".")[0] if "." in key and verb is TRAIN else ""
            shared = key.startswith(("gpu.", "data.", "finetune.")) and verb not in (TRAIN, BENCH)
            if not (shared or (verb in (PREPARE, DIAGNOSE) and key in dict(keys(TRAIN.schema)))):
                default = "{}" if field.type is dict else show(field.default) or '""'
                row = f"| `{key}` | `{default}` | {describe(field)} | {field.metadata['rule'].doc} |"
                sections.setdefault(section, []).append(row)
        for rows in sections.values():
            lines += ["\n| key | default | values | meaning |", "|---|---|---|---|", *rows]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    sys.stdout.buffer.write(render().encode("utf-8"))

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest

from gptlab import api, generate, prepare
from gptlab.__main__ import main
from gptlab.config.output import forgiving_output
from gptlab.errors import UserError, printable
from gptlab.reporting.talking import show_text
from gptlab.reporting.terminal import print_table
from tests.support import ROOT

ESCAPES = "a\x1b]0;T\x07\x1b[35m\x9b2J\rb\u202ec\u2066"
SPELLED = r"a\x1b]0;T\x07\x1b[35m\x9b2J\rb\u202ec\u2066"


def is_text(printed):
    return not re.search("[\x1b\x07\x9b\r\u202e\u2066]", printed)


def test_controls_are_spelled_out_and_ordinary_text_is_left_alone():
    ordinary = "Zoë\tשלום\u200f 👩\u200d🔬\r\n"
    assert printable(ESCAPES) == SPELLED and printable(ordinary) == ordinary


@pytest.mark.parametrize("to_stderr", [False, True])
def test_whatever_a_verb_prints_stays_text(to_stderr, capsys):
    with forgiving_output(to_stderr=to_stderr):
        print("\r" + ESCAPES)
        print(ESCAPES, file=sys.stderr)
        print_table([ESCAPES], [[ESCAPES]])
    printed = "".join(capsys.readouterr())
    assert is_text(printed) and printed.count(SPELLED) == 4


def test_a_librarys_download_bar_can_redraw_but_its_label_stays_text(capsys):
    with forgiving_output(to_stderr=False):
        sys.stderr.write("\r" + ESCAPES)
        sys.stderr.write("\x1b[A\x1b[A")
    assert capsys.readouterr().err == f"\r{SPELLED}\x1b[A\x1b[A"


def test_field_names_file_names_keys_and_verbs_stay_text(tmp_path, capsys):
    (table := tmp_path / "a\x1b[2J.csv").write_text(
        "a\x1b]0;T\x07,b\n" + "x y z,u v w\n" * 30, encoding="utf-8"
    )
    assert prepare.main([f"data.path={table}"]) == prepare.main([f"{ESCAPES}=1"]) == main([ESCAPES]) == 2
    with pytest.raises(UserError) as raised:
        api.prepare(f"data.path={table}")
    printed = "".join(capsys.readouterr()) + str(raised.value)
    assert is_text(printed) and r"a\x1b]0;T\x07" in printed and r"a\x1b[2J.csv" in printed


def test_generated_text_is_exact_in_a_file_and_in_json_but_not_on_a_terminal(run_train, capsys, monkeypatch):
    run = run_train("data.tokenizer=byte", "model.bigram_start=false")["run"]  # which still draws any byte
    words = [f"run={run}", "prompt=a\x1b[2J", "max_tokens=200", "seed=1"]
    capsys.readouterr()
    assert generate.main([*words, "json=true"]) == 0
    out, err = capsys.readouterr()
    text = json.loads(out)["text"]
    assert printable(text) != text and printable(err) == err
    assert generate.main(words) == 0
    assert capsys.readouterr().out == f"a\x1b[2J{text}\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    show_text(ESCAPES, is_result=True)
    assert capsys.readouterr().out == SPELLED


def test_json_keeps_the_true_values(tmp_path, capsys):
    run = shutil.copytree(ROOT / "tests/fixtures/format-1/run", tmp_path / "a\x1b[2J")
    (run / "metrics.jsonl").unlink()
    assert main(["report", f"run={run}", "json=true"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["report"] == str(run / "report.html") and is_text(out + err)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pty")
def test_on_a_terminal_a_bar_draws_while_text_around_it_stays_text():
    script = f"""
from rich.progress import BarColumn
from gptlab.config.command import run_command
from gptlab.config.compose import REPORT
from gptlab.reporting.terminal import ProgressBar

def job(_):
    with ProgressBar(BarColumn()) as bar:
        bar.update(bar.add_task("bar " + {ESCAPES!r}), refresh=True)
        print("above", {ESCAPES!r})
    print("after", {ESCAPES!r})
    raise ValueError({ESCAPES!r})

run_command(REPORT, job, [])
"""
    screen, terminal = os.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200", "PYTHONUTF8": "1"}
    process = subprocess.Popen(
        [sys.executable, "-c", script], stdout=terminal, stderr=terminal, env=environment, cwd=ROOT
    )
    os.close(terminal)
    content = b""
    with suppress(OSError):  # how Linux says that the other end has closed
        while chunk := os.read(screen, 4096):
            content += chunk
    os.close(screen)
    shown = content.decode()
    assert process.wait() == 1 and "━" in shown and "\x1b[?25l" in shown and r"\x1b[?25" not in shown
    assert all(f"{where} {SPELLED}" in shown for where in ("bar", "above", "after", "ValueError:"))
    assert not re.search(r"\x1b\]|\x1b\[35m|[\x07\x9b\u202e]", shown)

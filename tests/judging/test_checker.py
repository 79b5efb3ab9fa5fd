"""Rewards: the built-in ones, and functions as they are written for TRL."""

import math
import textwrap

import numpy as np
import psutil
import pytest

from gptlab.config.rewards import parse_rewards, with_absolute_files
from gptlab.config.schema import DataConfig, FinetuningConfig
from gptlab.data.prompt_table import PromptTable
from gptlab.errors import UserError
from gptlab.judging import built_in
from gptlab.judging.checker import Answer, CheckedRow, Checker, CheckerFailed, Progress, total_rewards

ROWS = [
    CheckedRow(f"a.csv, line {n + 2}", f"{n} + 1?", {"sum": n + 1, "tags": ["x"]}, str(n + 1))
    for n in range(3)
]
ANSWERS = [Answer(row, text, [7, 8]) for row, text in zip(ROWS, ["1", "boom", "It is 3."], strict=True)]


@pytest.fixture
def checker_of(tmp_path):
    def make(code, names="f", seconds=60):
        (tmp_path / "check.py").write_text(textwrap.dedent(code), encoding="utf-8")
        rewards = ",".join(
            name if name == "number" else f"{tmp_path / 'check.py'}:{name}" for name in names.split()
        )
        return Checker(rewards, seconds, ["prompt", "sum", "tags"])

    return make


@pytest.mark.parametrize(
    ("reward", "answer", "expected", "value"),
    [
        ("number", "12 + 34 = 46.", "46", 1),
        ("number", "46 is not it: 47", "46", 0),
        ("number", "146", "46", 0),
        ("number", "It costs $1,234.50", "1234.5", 1),
        ("number", "So 3-5 = −2", "Working. #### -2", 1),
        ("number", "pages 3-5", "-5", 0),
        ("number", "1/2", ".5", 1),
        ("number", "1,2,3", "3", 1),
        ("number", "<think>It is 5.</think>No idea.", "5", 0),
        ("number", "9" * 5000, "5", 0),
        ("number", "5", "five", None),
        ("match", " paris. ", "Paris", 1),
        ("match", "Paris, France", "Paris", 0),
        ("match", "Paris", None, None),
        ("json", '```json\n{"b": 2, "a": 1}\n```', '{"a": 1, "b": 2}', 1),
        ("json", '{"a": 2}', '{"a": 1}', 0),
        ("json", '{"a": 2}', None, 1),
        ("json", 'Here: {"a": 2}', None, 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_built_in_reward_judges_against_the_rows_answer(reward, answer, expected, value):
    assert built_in.REWARDS[reward](answer, expected) == value


def test_functions_are_called_as_trl_calls_them_and_add_up(checker_of, tmp_path):
    (tmp_path / "beside.py").write_text("GAIN = 10", encoding="utf-8")
    checker = checker_of(
        """
        import asyncio, signal
        from beside import GAIN

        def f(prompts, completions, completion_ids, sum, tags, trainer_state, log_metric, **others):
            print("what a function prints does no harm")
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # which only a main thread may do
            assert prompts[1] == "1 + 1?" and completion_ids[0] == [7, 8] and tags[0] == ["x"]
            return [None if text == "boom" else GAIN * total + trainer_state.global_step
                    for text, total in zip(completions, sum)]

        async def g(completions):
            await asyncio.sleep(0)
            return (None if text == "boom" else True for text in completions)
        """,
        "f g g number",
    )
    rewards = checker(ANSWERS, Progress(global_step=5))
    np.testing.assert_array_equal(rewards, [[15, 1, 1, 1], [math.nan, math.nan, math.nan, 0], [35, 1, 1, 1]])
    assert checker.names == ["f", "g", "g_2", "number"]
    np.testing.assert_array_equal(total_rewards(rewards), [18, 0, 38])
    assert math.isnan(total_rewards(rewards[:, :3])[1])


def test_completions_are_turns_where_the_prompts_are(checker_of, tmp_path):
    lines = '{"prompt": [{"role": "user", "content": "Hi"}], "n": 2}\n'
    lines += '{"prompt": [{"role": "user", "content": "Yo"}]}\n'
    (tmp_path / "a.jsonl").write_text(lines, encoding="utf-8")
    rows = [
        CheckedRow.of(row)
        for row in PromptTable(DataConfig(path=str(tmp_path / "a.jsonl")), FinetuningConfig())
    ]
    checker = checker_of("""
        def f(prompts, completions, **_):
            assert [turn["role"] for turn in prompts[0] + completions[0]] == ["user", "assistant"]
            return [len(p[0]["content"] + c[0]["content"]) for p, c in zip(prompts, completions)]
    """)
    assert checker([Answer(row, "abc") for row in rows]).tolist() == [[5], [5]]


@pytest.mark.parametrize(
    ("on_boom", "cause"),
    [
        ("1 / 0", "raised ZeroDivisionError at check.py, line 4"),
        ("'high'", "returned 'high' as a reward"),
        ("float('inf')", "returned inf as a reward"),
        ("sys.exit(3)", "raised SystemExit"),
        ("os._exit(0)", "ended its process"),
        pytest.param("re.match('(a+)+$', 'a' * 99 + 'b')", "took over 3 s", marks=pytest.mark.slow),
    ],
)
def test_a_failure_names_the_row_and_the_answer_and_leaves_no_process(checker_of, on_boom, cause):
    code = f"""
        import os, re, sys
        def f(completions, **_):
            return [{on_boom} if text == "boom" else 1 for text in completions]
    """
    before, checker = set(psutil.Process().children()), checker_of(code, seconds=3 if "over" in cause else 60)
    with pytest.raises(CheckerFailed) as failure:
        checker(ANSWERS)
    assert cause in str(failure.value) and "a.csv, line 3, and the answer is 'boom'" in str(failure.value)
    assert checker(ANSWERS[:1]).tolist() == [[1]]
    del checker, failure
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (
            "def f(completion, answer): return 1",
            "takes completion, but it is called by keyword with sum, tags, prompts",
        ),
        ("def score(completions): return []", "is no function; that file has score"),
        ("def f(completions): return 1.0", "returned float, and not a list"),
        ("def f(completions): return [1.0]", "returned 1 rewards for 4 completions"),
        ("def f(:", "raised SyntaxError"),
    ],
)
def test_a_function_that_cannot_work_is_found_by_trying_it(checker_of, code, message):
    with pytest.raises(UserError, match=message):
        checker_of(code).try_on(ROWS)


def test_a_reward_that_names_nothing_usable_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for text, message in [
        ("numbr", "Did you mean number"),
        ("check.py", "as in check.py:score"),
        (",", "is empty"),
    ]:
        with pytest.raises(UserError, match=message):
            parse_rewards(text)
    with pytest.raises(UserError, match=r"gone\.py, which is no file"):
        Checker("gone.py:f", 1, []).try_on(ROWS)
    with pytest.raises(UserError, match=r"no row has one\. Name that column"):
        Checker("number", 1, []).try_on([ROWS[0]._replace(expected=None)])
    assert with_absolute_files("a.py:f, JSON,trl.rewards:g") == f"{tmp_path / 'a.py'}:f,json,trl.rewards:g"

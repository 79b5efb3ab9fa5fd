"""Rollouts: the answers that a model writes to a batch of prompts, with their rewards and their figures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from gptlab.config.schema import GrpoConfig
from gptlab.data.examples.batch import ExampleBatch, Figure
from gptlab.data.examples.store import Tokens
from gptlab.datasets.examples import ExampleDataset
from gptlab.datasets.prompts import PromptDataset, prompt_of
from gptlab.engine.generation import Prompt, Sampling
from gptlab.judging.checker import Answer, Checker, Progress, total_rewards
from gptlab.runs.metrics import Metric
from gptlab.tasks.task_engine import TaskEngine

METRICS: tuple[Metric, ...] = (
    Metric(
        "reward",
        "reward",
        higher_is_better=True,
        group="checker",
        chart="Reward",
        verdict="Its reward on the $rows went from $before to $value.",
        is_objective=True,
    ),
    Metric("answer_tokens", "answer length in tokens", group="checker"),
    Metric("cut_share", "answers that were cut", is_share=True, group="checker"),
    Metric("no_signal_share", "groups with no signal", is_share=True, group="checker"),
)
_SHOWN_CHARACTERS = 600


class Rollout(NamedTuple):
    example: Tokens  # the prompt and the answer, with its stop token if it has one
    logprobs: np.ndarray  # of the answer's tokens, as the sampler had them
    text: str
    is_cut: bool
    reward: float  # NaN if every function gave None
    rewards: Sequence[float] = ()  # of each function


@dataclass(frozen=True)
class Group:
    """The rollouts of one prompt."""

    question: str
    rollouts: Sequence[Rollout]

    @cached_property
    def rewarded(self) -> list[Rollout]:
        return [rollout for rollout in self.rollouts if not math.isnan(rollout.reward)]

    @cached_property
    def mean_reward(self) -> float:
        return float(np.mean([rollout.reward for rollout in self.rewarded]))

    @property
    def has_signal(self) -> bool:
        return len({rollout.reward for rollout in self.rewarded}) > 1

    @property
    def tokens(self) -> int:
        return sum(len(rollout.example.ids) for rollout in self.rollouts)


def metrics_for(checker: Checker) -> tuple[Metric, ...]:
    """Of several rewards, each is logged beside their sum."""
    names = checker.names if len(checker.names) > 1 else []
    parts = (
        Metric(f"reward_{name}", f"reward of {name}", group="checker", chart="Each reward") for name in names
    )
    return (*METRICS, *parts)


def roll_out(batch: ExampleBatch, engine: TaskEngine[ExampleDataset]) -> list[Group]:
    """A group of sampled answers for each prompt of a step, or one greedy answer for each of a validation."""
    data, keys, train = cast(PromptDataset, engine.data), engine.config.grpo, engine.config.train
    max_tokens = int(keys.max_tokens)
    prompts = [
        Prompt(ids, min(max_tokens, data.seq_len - len(ids))) for ids in map(prompt_of, batch.examples)
    ]
    if batch.is_training:
        size, split = keys.group_size, data.train_rows
        # Each place in the run has a seed of its own, so a resumed run writes the same answers.
        seed = train.seed << 32
        sampling = Sampling(
            max_tokens=max_tokens, temperature=keys.temperature, seed=seed, tempered_logprobs=True
        )
    else:
        size, split, sampling = 1, data.val_rows, Sampling(max_tokens=max_tokens, temperature=0)
    completions = engine.generate(prompts, sampling, answers=size, first_number=batch.first or 0)
    decode = data.prompter().decode
    answers = [
        Answer(
            split[batch.numbers[number // size]],
            decode(completion.token_ids, special=False),
            completion.all_token_ids,
        )
        for number, completion in enumerate(completions)
    ]
    progress = Progress(engine.step, train.max_steps or 0, (batch.first or 0) / len(data.train))
    rewards = engine.on_first_rank(lambda: data.checker(answers, progress), phase="checker")
    totals, rollouts = total_rewards(rewards), []
    for number, (completion, answer) in enumerate(zip(completions, answers, strict=True)):
        logprobs = [*completion.logprobs]
        if completion.stop_logprob is not None:
            logprobs.append(completion.stop_logprob)
        example = _example(prompts[number // size].ids, answer.token_ids)
        is_cut = completion.stop == "length"
        rollouts.append(
            Rollout(
                example, np.array(logprobs), answer.text, is_cut, totals[number], rewards[number].tolist()
            )
        )
    return [
        Group(answers[first].row.question, rollouts[first : first + size])
        for first in range(0, len(rollouts), size)
    ]


def rehearsal_groups(batch: ExampleBatch, keys: GrpoConfig) -> list[Group]:
    """Made-up answers, for the check of the fast paths: pieces of each prompt, with rewards that differ."""
    groups = []
    for ids in map(prompt_of, batch.examples):
        answers = [ids[number % len(ids) :][: int(keys.max_tokens)] for number in range(keys.group_size)]
        rollouts = [
            Rollout(_example(ids, answer), np.full(len(answer), -100.0), "", False, float(number % 2))
            for number, answer in enumerate(answers)
        ]
        groups.append(Group("", rollouts))
    return groups


def _example(prompt: Sequence[int], answer: Sequence[int]) -> Tokens:
    ids = np.array([*prompt, *answer], dtype=np.int64)
    return Tokens(ids, np.arange(len(ids)) >= len(prompt))


def figures_of(groups: Sequence[Group], metrics: Sequence[Metric], *, is_training: bool) -> dict[str, Figure]:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    values: dict[str, Sequence[float]] = {
        "reward": [rollout.reward for rollout in rollouts],
        "answer_tokens": [len(rollout.logprobs) for rollout in rollouts],
        "cut_share": [rollout.is_cut for rollout in rollouts],
    }
    if is_training:
        values["no_signal_share"] = [not group.has_signal for group in groups]
    for number, metric in enumerate(metrics[len(METRICS) :]):
        values[metric.name] = [rollout.rewards[number] for rollout in rollouts if rollout.rewards]
    return {
        name: Figure(float(np.nansum(found)), int(np.count_nonzero(~np.isnan(found))))
        for name, found in values.items()
    }


def best_and_worst(groups: Sequence[Group]) -> str | None:
    """Of the group whose rewards differ most."""
    judged = [sorted(group.rewarded, key=lambda rollout: rollout.reward) for group in groups]
    spreads = [ranked[-1].reward - ranked[0].reward if ranked else -1 for ranked in judged]
    number = int(np.argmax(spreads))
    if not judged[number]:
        return None
    parts = [f"Prompt\n{_short(groups[number].question)}"]
    for title, rollout in (("Best", judged[number][-1]), ("Worst", judged[number][0])):
        cut = ", cut at the limit" if rollout.is_cut else ""
        parts.append(f"{title} answer (reward {rollout.reward:.3g}{cut})\n{_short(rollout.text)}")
    return "\n\n".join(parts)


def _short(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} … {text[-half:]}"


def why_no_signal(groups: Sequence[Group], keys: GrpoConfig) -> str:
    """The likeliest cause, with its remedy and an example."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    rewards = {rollout.reward for group in groups for rollout in group.rewarded}
    if not rewards:
        cause = "The checker gave None for every answer. Have it return numbers for these rows."
    elif 2 * sum(rollout.is_cut for rollout in rollouts) > len(rollouts):
        cause = (
            f"Most answers were cut at {keys.max_tokens} tokens. Start anew with a larger grpo.max_tokens, "
            "or ask for short answers in the prompts."
        )
    elif all(len({rollout.text for rollout in group.rollouts}) == 1 for group in groups):
        cause = f"Each prompt's answers were all the same. Raise grpo.temperature above {keys.temperature:g}."
    elif len(rewards) > 1:
        cause = "The rewards differ only between prompts. Check that the checker reads the completions."
    else:
        cause = (
            f"Every reward was {rewards.pop():g}. If that is the lowest, give credit for partly right "
            "answers, add easier prompts, or first fine-tune on a few examples. If it is the highest, add "
            "harder prompts."
        )
    example = f"To {_short(groups[0].question)!r}, one answer was {_short(rollouts[0].text)!r}."
    return (
        f"The run has no signal: for each of its first {len(groups)} prompts, all answers had the same "
        f"reward, so none can be preferred. {cause} {example}"
    )

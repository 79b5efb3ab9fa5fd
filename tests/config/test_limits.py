from contextlib import suppress
from typing import get_args

import pytest

from gptlab.config.compose import FINETUNE, GENERATE, VERBS, Request, compose
from gptlab.config.options import keys, parse, unflatten
from gptlab.config.schema import TrainConfig
from gptlab.errors import UserError
from gptlab.planning.plan import plan
from gptlab.tasks.pretrain import Pretrain
from tests.support import CPU, H100, corpus, make_plan


def numeric(schema):
    fields = ((key, field, get_args(field.type) or [field.type]) for key, field in keys(schema))
    return {key: field.metadata["rule"] for key, field, kinds in fields if {int, float} & {*kinds}}


@pytest.mark.parametrize("verb", VERBS, ids=lambda verb: verb.name)
def test_every_numeric_key_has_limits_at_both_ends(verb):
    for key, rule in numeric(verb.schema).items():
        assert (rule.at_most, rule.below) != (None, None) != (rule.at_least, rule.above), key
        with pytest.raises(UserError, match=r"at most|below"):
            parse(verb.schema, unflatten({key: 10**19}))


@pytest.mark.parametrize(
    ("verb", "word"), [(FINETUNE, "train.batch_size=1e12"), (GENERATE, "repetition_penalty=1e-300")]
)
def test_an_absurd_value_is_refused_with_the_range(verb, word):
    with pytest.raises(UserError, match=r"at least .* and at most"):
        compose(verb, [word])


@pytest.mark.parametrize("hardware", [CPU, H100], ids=["cpu", "h100"])
def test_a_value_at_a_limit_is_refused_or_gives_a_plan_that_can_be_resumed(hardware):
    planned = 0
    for key, rule in numeric(TrainConfig).items():
        least = rule.above + 5e-324 if rule.above == 0 else rule.at_least
        for value in {least, rule.at_most} - {None}:
            made, config = None, parse(TrainConfig, unflatten({key: value}))
            with suppress(UserError):
                made = plan(Request(config, (f"{key}={value}",)), hardware, corpus(), Pretrain())
            if made:
                assert parse(TrainConfig, made.resolve(config)).train.seq_len == made.seq_len, key
                planned += 1
    assert planned > 80


def test_gradient_accumulation_cannot_take_the_global_batch_past_its_limit():
    with pytest.raises(UserError, match="over 1,000,000 sequences"):
        make_plan("gpu.batch_size=64", "gpu.accumulation=1e6", on=H100)

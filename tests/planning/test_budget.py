"""What the defaults make of a text and a time limit."""

from dataclasses import replace
from itertools import pairwise

import pytest

from gptlab.errors import UserError
from gptlab.planning.budget import excess_loss
from tests.support import CPU, H100, RTX4090, corpus, make_plan

TALE = replace(corpus(108_000, 66), text_bytes=120_000, tokenizer="char")
NOVEL, SHELF = corpus(250_000, 4096), corpus(2_500_000, 4096)


def epochs_of(made, data):
    return made.length.max_sequences * made.seq_len / data.train_tokens


@pytest.mark.parametrize("data", [TALE, NOVEL, SHELF])
def test_once_the_data_is_the_limit_more_time_changes_nothing(data):
    def learning(made):
        return made.model, made.global_batch_size, made.length.max_steps, made.optimizer, made.average

    hour, week = (make_plan(f"train.max_time={time}", on=RTX4090, data=data) for time in ("1h", "7d"))
    assert learning(hour) == learning(week) and hour.may_end_early and hour.seconds < 600
    assert 8 <= epochs_of(hour, data) <= 30
    assert hour.model.dropout >= 0.1 and hour.average and hour.model.tied and not hour.warnings
    assert (hour.model.token_noise > 0) == (data is not TALE)


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("data", [TALE, NOVEL, SHELF, corpus()])
@pytest.mark.parametrize("hardware", [CPU, RTX4090])
def test_more_time_never_gets_a_smaller_model(data, hardware):
    times = ("15s", "30s", "90s", "300s", "1h", "8h")
    shapes = [make_plan(f"train.max_time={time}", on=hardware, data=data).model for time in times]
    assert all(a.matrix_parameters <= b.matrix_parameters for a, b in pairwise(shapes))
    assert hardware is RTX4090 or shapes[0].d_model <= 128


def test_repeated_tokens_are_worth_less_than_new_ones_and_at_last_nothing():
    shape = make_plan("model=gpt_nano").model
    once, four, many, more = (excess_loss(shape, epochs * 1e6, 10**6) for epochs in (1, 4, 100, 1000))
    assert excess_loss(shape, 4e6, 4 * 10**6) < four < once and more == pytest.approx(many)


def test_fresh_text_gets_a_bigram_start_and_no_regularisation():
    made = make_plan("train.max_time=60s", data=SHELF)
    decided = {decision.key: decision.value for decision in made.decisions}
    assert decided["model.bigram_start"] and not (made.model.tied or made.model.random_blocks or made.average)
    assert made.optimizer.lr > 0.015 and made.optimizer.quick_muon
    assert made.sampled_softmax and not make_plan("train.max_steps=500", data=SHELF).sampled_softmax


def test_four_epochs_of_a_large_corpus_get_the_plain_recipe():
    made = make_plan("model=gpt_large", on=H100)
    assert made.model.tied and not (made.model.random_blocks or made.average or made.optimizer.quick_muon)
    assert (made.optimizer.lr, made.optimizer.momentum) == (0.015, 0.95)


def test_given_values_win_on_repeated_text():
    words = ("train.max_time=1h", "train.epochs=200", "model.dropout=0.3", "optim.weight_decay=0.01")
    made = make_plan(*words, "train.average=0", "model.tied=false", on=H100, data=NOVEL)
    assert round(epochs_of(made, NOVEL)) == 200 and not made.may_end_early
    assert (made.model.dropout, made.model.dropped_attention, made.model.token_noise) == (0.3, 0.3, 0)
    assert (made.optimizer.weight_decay, made.average, made.model.tied) == (0.01, 0, False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model.bigram_start=true model.tied=true", "model.tied=true does not"),
        ("train.average=0.1 parallel=fsdp parallel.devices=2", "whole model"),
        ("train.sampled_softmax=0.5 train.label_smoothing=0.1", "train.sampled_softmax=0"),
    ],
)
def test_what_cannot_be_honoured_is_refused(words, message):
    with pytest.raises(UserError, match=message):
        make_plan("model=gpt_nano", *words.split(), data=NOVEL)


def test_trained_weights_are_not_held_to_20_tokens_a_parameter():
    made = make_plan("model=gpt_small", "init=somewhere", data=corpus(9000, 4096))
    assert not made.warnings and made.length.max_steps >= 8 and not made.model.random_blocks
    small = make_plan("model=gpt_nano", "init=somewhere")
    assert epochs_of(small, corpus()) == pytest.approx(1, rel=0.01)


def test_the_last_validation_is_a_sample_only_where_the_whole_would_eat_the_time():
    def tokens(*words, data=None):
        return make_plan(*words, data=data).monitoring.last_val_tokens

    assert tokens("train.max_time=60s") == 2**16
    assert (
        tokens("train.max_time=60s", data=NOVEL) == tokens("train.max_time=3d", data=SHELF) == tokens() == 0
    )

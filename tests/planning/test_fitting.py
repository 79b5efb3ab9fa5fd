import re
from dataclasses import replace

import pytest

from gptlab.config.compose import TRAIN, compose
from gptlab.diagnosis.table import MODELS, TIERS
from gptlab.hardware.cards import imagine
from gptlab.planning.fitting import DoesNotFit
from gptlab.units import GIB
from tests.support import CPU, H100, RTX4060, corpus, make_plan

GPT2_TOKENS = corpus(10**10, 50257)


def on_tier(tier, *words):
    hardware = imagine(compose(TRAIN, [f"gpu={tier}"]).config.gpu).hardware
    return make_plan(f"gpu={tier}", *words, on=hardware, data=GPT2_TOKENS)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("tier", TIERS)
def test_every_preset_fits_a_tier_with_headroom_or_is_refused_with_a_remedy_that_fits(tier):
    for model in MODELS:
        try:
            made = on_tier(tier, f"model={model}")
        except DoesNotFit as refusal:
            remedies = re.findall(r"\S+=\w+", refusal.remedy)
            assert remedies and all(on_tier(tier, f"model={model}", remedy) for remedy in remedies)
        else:
            assert made.memory_bytes <= 0.9 * made.capacity_bytes and made.optimizer.name == "muon"


@pytest.mark.parametrize(
    ("tier", "model", "context"),
    [("24gb", "gpt_medium", 512), ("12gb", "gpt_small", 256), ("8gb", "gpt_mini", 256)],
)
def test_512_sequences_a_step_fit_without_recompute(tier, model, context):
    made = on_tier(tier, f"model={model}", f"train.seq_len={context}", "train.batch_size=512")
    assert (
        made.global_batch_size == 512 and made.accumulation > 1 and not made.execution.gradient_checkpointing
    )


def test_as_memory_shrinks_the_batch_goes_first_then_recompute_then_offload():
    stages = []
    for tenths in [300, 150, *range(90, 20, -4)]:
        try:
            run = make_plan("model=gpt_medium", f"gpu.memory_gb={tenths / 10}", on=H100).execution
        except DoesNotFit:
            stages.append("refused")
        else:
            if run.offload:
                stages.append("offload")
            else:
                stages.append("recompute" if run.gradient_checkpointing else run.micro_batch_size)
    order = list(dict.fromkeys(stages))
    sizes = order[:-3]
    assert order[-4:] == [1, "recompute", "offload", "refused"] and sizes == sorted(sizes, reverse=True)
    assert stages == sorted(stages, key=order.index)


def test_eight_bit_moments_are_suggested_and_never_chosen():
    made = make_plan("model=gpt_medium", "optim=adamw", "gpu.memory_gb=5.5", on=H100)
    assert made.execution.offload and made.optimizer.name == "adamw"
    assert any("optim=adamw8bit would fit" in warning for warning in made.warnings)
    with pytest.raises(DoesNotFit, match="optim=adamw8bit or model=gpt_small"):
        make_plan("model=gpt_medium", "optim=adamw", "gpu.memory_gb=5.5", "train.seq_len=128")


def test_the_plan_is_for_the_memory_that_is_free_now():
    busy = replace(RTX4060, free_bytes=4 * GIB)
    idle, shared = (make_plan("gpu=rtx4060", "model=gpt_small", on=card) for card in (RTX4060, busy))
    assert (
        shared.execution.micro_batch_size < idle.execution.micro_batch_size and shared.memory_bytes < 4 * GIB
    )


def test_offload_needs_room_in_the_host_and_saves_nothing_on_a_cpu():
    words = ["model=gpt_medium", "gpu.offload=true"]
    with pytest.raises(DoesNotFit, match="more than the host's"):
        make_plan(*words, on=replace(RTX4060, host_bytes=GIB))
    assert make_plan(*words, on=RTX4060).memory.optimizer == 0 < make_plan(*words, on=CPU).memory.optimizer


def test_a_copy_for_saving_is_counted_on_a_cpu_and_given_up_when_there_is_no_room():
    words = ["model=gpt_small", "train.seq_len=64", "gpu.batch_size=1"]
    roomy, tight = make_plan(*words), make_plan(*words, "gpu.memory_gb=3")
    assert roomy.monitoring.background_saves and roomy.memory.checkpoint > roomy.memory.weights
    assert not tight.monitoring.background_saves and "wait for each save" in tight.warnings[-1]


def test_more_time_a_faster_device_and_more_data_each_buy_a_larger_model():
    def size(time, on=H100, tokens=10**10):
        return make_plan(f"train.max_time={time}", on=on, data=corpus(tokens)).model.parameters

    assert size("8h", on=CPU) < size("8h", on=RTX4060) < size("8h")
    assert size("2m") < size("1h") < size("8h") > size("8h", tokens=10**7)

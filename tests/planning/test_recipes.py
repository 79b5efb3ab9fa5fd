import json
import subprocess
import sys
from dataclasses import replace

import pytest

from gptlab.config.compose import FINETUNE, TRAIN, compose
from gptlab.config.options import flatten
from gptlab.data.facts import DataFacts
from gptlab.model.shape import BaseShape
from gptlab.model.workload import Workload
from gptlab.planning.fitting import DoesNotFit
from gptlab.planning.plan import plan
from gptlab.tasks.pretrain import Pretrain
from gptlab.tasks.sft import SFT
from gptlab.units import GIB
from tests.support import H100, ROOT, RTX4060, corpus, read_json, small_shape

BASE = BaseShape(
    **small_shape().to_dict(),
    name="tiny",
    method="lora",
    all_parameters=20_000,
    linear_parameters=16_000,
    trainable_parameters=1000,
    workload=Workload(mean_tokens=10.0, label_share=0.5, most_step_tokens=128),
)


def tuned(*words, base=BASE):
    return plan(compose(FINETUNE, words), RTX4060, DataFacts.assumed(1000, 100, 50, 100), SFT(), base)


def test_a_fine_tunes_loader_has_its_own_defaults_and_a_given_value_wins():
    def loading(made):
        return made.loader.workers, made.loader.preload, made.loader.pin_memory, made.length.max_sequences

    usual = tuned("train.epochs=1")
    assert loading(usual) == (0, False, False, 100)
    decided = {decision.key for decision in usual.decisions}
    assert decided >= {"data.workers", "data.preload", "data.pin_memory", "data.drop_last"}
    words = ["data.workers=2", "data.preload=true", "data.pin_memory=true", "data.drop_last=true"]
    given = tuned("train.epochs=1", *words)
    assert loading(given) == (2, True, True, 96) and given.memory.tokens == 0  # they are in the host


@pytest.mark.parametrize(("examples", "answer_tokens", "epochs"), [(108, 25, 6), (108, 200, 4), (500, 25, 3)])
def test_a_few_short_answers_get_more_epochs(examples, answer_tokens, epochs):
    base = BASE.with_workload(mean_tokens=400, label_share=answer_tokens / 400)
    data = DataFacts.assumed(400 * examples, 4000, base.vocab_size, examples)
    made = plan(compose(FINETUNE, ["base=tiny"]), H100, data, SFT(), base)
    assert made.length.max_sequences == epochs * examples


def test_a_base_that_does_not_fit_is_offered_a_leaner_method():
    large = replace(BASE, all_parameters=7 * 10**9, linear_parameters=68 * 10**8, n_layer=32)
    with pytest.raises(DoesNotFit, match=r"Try finetune\.method=qlora"):
        tuned(base=large)


def test_a_tasks_footprint_takes_room_from_the_micro_batch():
    class Heavy(Pretrain):
        def footprint(self, config, spec):
            return 3 * GIB

    request = compose(TRAIN, ["model=gpt_small"])
    plain, heavy = (plan(request, RTX4060, corpus(), task) for task in (Pretrain(), Heavy()))
    assert (
        heavy.execution.micro_batch_size < plain.execution.micro_batch_size
        and heavy.memory.workspace >= 3 * GIB
    )


@pytest.mark.parametrize(
    ("words", "key", "value"),
    [
        ("optim=adamw optim.lr=0.0123456789", "optimizer.lr", 0.0123456789),
        ("gpu.precision=fp8 parallel=fsdp", "precision", "fp8"),
        ("optim._target_=a.B optim.eps=1", "optimizer.arguments.eps", 1),
    ],
)
def test_a_plan_is_written_in_plain_containers(words, key, value):
    eight = replace(H100, native_fp8=True, gpus=8)
    made = plan(compose(TRAIN, words.split()), eight, corpus(), Pretrain())
    assert flatten(json.loads(json.dumps(made.to_dict())))[key] == value


def test_a_plan_is_written_with_the_released_keys():
    pretraining = plan(compose(TRAIN), H100, corpus(), Pretrain())
    added = {
        "offload_activations",
        "mlp_tile",
        "average",
        "sampled_softmax",
        "optimizer.quick_muon",
        "monitoring.last_val_tokens",
        "memory.margin",
        *("hardware.bandwidth", "hardware.ceiling", "earlier_runs", "teacher_seconds"),
        *("model.least_tokens", "model.paired_tokens", "model.other_work"),
        *("model.balanced_experts", "model.token_rows"),
    }
    added |= {f"model.{key}" for key in ("saved_share", "attention_dropout", "token_noise", "quick_dropout")}
    for fixture, made in {"format-1-lora": tuned(), "format-1-sharded": pretraining}.items():
        stored = read_json(ROOT / "tests/fixtures" / fixture / "run/plan.json")
        assert flatten(made.to_dict()).keys() - added == flatten(stored).keys()


def test_after_running_out_of_memory_the_config_agrees_with_the_plan_also_when_resumed():
    request = compose(
        TRAIN, ["model=gpt_nano", "train.batch_size=16", "gpu.batch_size=8", "gpu.accumulation=2"]
    )
    first = plan(request, H100, corpus(), Pretrain())
    lighter = first.with_execution(first.execution.lighter(), "ran out of memory")
    resumed = plan(request, H100, corpus(), Pretrain(), kept=lighter.execution)
    for made in (lighter, resumed):
        gpu = made.resolve(request.config)["gpu"]
        assert (
            (gpu["batch_size"], gpu["accumulation"])
            == (4, 4)
            == (made.execution.micro_batch_size, made.accumulation)
        )
    assert "gpu.batch_size=4: ran out of memory" in lighter.to_dict()["reasons"]


def test_the_planner_imports_no_torch():
    code = "import sys, gptlab.planning.plan; print('torch' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True).stdout.strip() == b"False"
    )

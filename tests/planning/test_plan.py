from dataclasses import replace

import pytest

from gptlab.config.compose import CONF_DIR, TRAIN, compose
from gptlab.errors import UserError
from gptlab.planning.plan import plan
from gptlab.planning.sizing import PRESETS
from gptlab.tasks.pretrain import Pretrain
from gptlab.units import GIB
from tests.support import CPU, H100, RTX4060, RTX4090, T4, corpus, make_plan

PYTHON_LIBRARY = corpus(3_000_000, 4096)


def warned(made, words):
    return any(words in warning for warning in made.warnings)


@pytest.mark.parametrize(
    ("hardware", "precision"),
    [(CPU, "fp32"), (replace(CPU, native_bf16=True), "bf16"), (T4, "fp16"), (H100, "bf16")],
)
def test_precision_is_the_best_native_one(hardware, precision):
    assert make_plan(on=hardware).execution.precision == precision


def test_a_files_precision_yields_to_the_card_and_a_given_one_does_not():
    from_file, given = make_plan("gpu=h100", on=T4), make_plan("gpu.precision=bf16", on=T4)
    assert from_file.execution.precision == "fp16" and warned(from_file, "not native")
    assert given.execution.precision == "bf16" and warned(given, "emulated")


@pytest.mark.slow
def test_every_file_in_conf_gives_a_plan():
    for path in CONF_DIR.glob("*/*.yaml"):
        needed = ["optim=adamw"] if path.stem == "deepspeed" else []
        made = make_plan(f"{path.parent.name}={path.stem}", *needed, on=H100)
        assert made.memory_bytes < made.capacity_bytes, path


def test_the_presets_that_auto_chooses_from_are_those_in_conf():
    for name, size in PRESETS.items():
        shape = make_plan(f"model={name}", on=H100).model
        assert (shape.n_layer, shape.d_model) == size


def test_every_auto_is_settled_with_a_reason():
    request = compose(TRAIN, ["data.tokenizer=bpe", "data.vocab_size=32768", "data.val_fraction=0.1"])
    made = plan(request, RTX4090, corpus(), Pretrain())
    resolved = made.resolve(request.config)
    sections = {group: values for group, values in resolved.items() if isinstance(values, dict)}
    left = {f"{group}.{key}" for group, values in sections.items() for key in values if values[key] == "auto"}
    assert left == {
        "gpu.name",
        "data.encoding",
        "data.format",
        "data.share_prefix",
        "data.text_field",
        *(f"dpo.{key}" for key in ("beta", "sft_weight", "bad_weight")),
        *("grpo.max_tokens", "grpo.parallel_answers"),
        *(f"distill.{key}" for key in ("temperature", "draws", "text_weight")),
        "finetune.task",
        "finetune.template",
        "lora.alpha",
        *(f"parallel.{key}" for key in ("name", "devices", "nodes", "zero_stage")),
    }  # no part of this plan
    assert all(decision.reason for decision in made.decisions)


@pytest.mark.parametrize("optim", ["muon", "adamw"])
def test_the_card_never_changes_what_is_learned(optim):
    def learning(made):
        return made.model, made.global_batch_size, made.length, made.optimizer, made.schedule

    words = ("model=gpt_small", f"optim={optim}")
    plans = [make_plan(*words, on=hardware) for hardware in (CPU, T4, RTX4060, H100)]
    plans.append(make_plan(*words, "gpu=8gb", "gpu.batch_size=3", "gpu.recompute=true", on=RTX4090))
    assert len({learning(made) for made in plans}) == 1
    assert len({made.execution.micro_batch_size for made in plans}) > 2


def test_a_larger_corpus_a_faster_card_and_more_time_each_get_a_larger_model():
    def size(*words, on=H100, data=None):
        return make_plan(*words, on=on, data=data).model.parameters

    assert size(data=PYTHON_LIBRARY) < size(on=RTX4060) < size()
    assert size("train.max_time=5m") < size()


def test_a_run_with_no_length_stops_at_20_tokens_a_parameter_or_4_epochs():
    def tokens(made):
        return made.length.max_steps * made.global_batch_size * made.seq_len

    ample, scarce = make_plan("model=gpt_micro"), make_plan("model=gpt_micro", data=PYTHON_LIBRARY)
    assert tokens(ample) == pytest.approx(20 * ample.model.parameters, rel=0.01)
    assert tokens(scarce) == pytest.approx(4 * 3_000_000, rel=0.01)
    starved = make_plan("model=gpt_small", data=PYTHON_LIBRARY)
    assert warned(starved, "far too small") and not warned(ample, "far too small")


def test_the_first_limit_ends_the_run_and_drop_last_trims_an_epoch():
    def length(*words):
        return make_plan("train.seq_len=10", "train.batch_size=8", *words, data=corpus(1001, 50)).length

    assert (length("train.epochs=1").max_steps, length("train.epochs=1").max_sequences) == (12, 96)
    kept = length("train.epochs=1", "data.drop_last=false")
    assert (kept.max_steps, kept.max_sequences) == (13, 100)
    assert length("train.epochs=1", "train.max_steps=5").max_steps == 5
    by_clock = length("train.max_time=2m", "train.end_early=false")
    assert (by_clock.max_steps, by_clock.max_seconds) == (None, 120)


def test_compile_auto_compiles_only_a_run_that_repays_it():
    assert make_plan("model=gpt_small", on=RTX4090).execution.compile == "default"
    assert make_plan("model=gpt_small", "train.max_steps=5", on=RTX4090).execution.compile is False
    assert make_plan("experiment=shakespeare_cpu").execution.compile is False


@pytest.mark.parametrize("mode", ["auto", "max-autotune"])
def test_with_no_compiler_the_run_goes_on_with_a_notice(mode):
    made = make_plan("model=gpt_small", f"gpu.compile={mode}", on=replace(RTX4090, compiler_problem="no gcc"))
    assert made.execution.compile is False and warned(made, "no gcc")


def test_cuda_graphs_serve_small_passes_and_reduce_overhead():
    assert make_plan("experiment=smoke", on=H100).execution.cuda_graphs
    assert not make_plan("model=gpt_medium", on=H100).execution.cuda_graphs
    assert make_plan("model=gpt_medium", "gpu.compile=reduce-overhead", on=H100).execution.cuda_graphs
    assert warned(make_plan("gpu.compile=reduce-overhead"), "no CUDA graphs")


def test_tokens_are_preloaded_when_they_fit_and_windows_gets_no_workers():
    small, large = make_plan(on=RTX4060, data=PYTHON_LIBRARY).loader, make_plan(on=RTX4060).loader
    assert (small.preload, small.workers) == (True, 0)
    assert (large.preload, large.workers, large.pin_memory) == (False, 2, True)
    assert make_plan(on=replace(RTX4060, windows=True)).loader.workers == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model=gpt_nano", "model.n_head=5"], "does not divide.*model.n_head=4"),
        (["model.d_model=30", "model.n_head=2"], "odd head width"),
        (["model.d_model=33"], "is odd"),
        (["model=gpt_small", "model.n_kv_head=5"], "model.n_kv_head=4"),
        (["model=gpt2", "model.qk_norm=true"], "model.arch=modern"),
        (["train.seq_len=4000000"], "longer than the data"),
    ],
)
def test_an_impossible_shape_is_refused_with_one_that_works(words, message):
    with pytest.raises(UserError, match=message):
        make_plan(*words, data=PYTHON_LIBRARY)


class TestAnAbsentCard:
    def test_gives_a_warning_and_a_short_trial_for_the_device_present(self):
        made = make_plan("gpu=rtx4090", "model=gpt_medium", data=PYTHON_LIBRARY)
        assert made.trial and warned(made, "no RTX 4090") and warned(made, "SHORT TRIAL")
        assert (made.model.n_layer, made.model.d_model) == (24, 1024)
        assert (made.execution.precision, made.optimizer.name, made.monitoring.val_whole) == (
            "fp32",
            "adamw",
            False,
        )
        assert made.seconds < 120 and made.memory_bytes < 12 * GIB

    def test_is_no_trial_when_a_length_is_given(self):
        made = make_plan("gpu=rtx4090", "model=gpt_medium", "train.max_steps=7")
        assert not made.trial and warned(made, "no RTX 4090")
        assert (made.optimizer.name, made.seq_len, made.length.max_steps) == ("muon", 1024, 7)

    def test_keeps_given_values_in_a_trial(self):
        made = make_plan("gpu=rtx4090", "model=gpt_mini", "gpu.batch_size=96", "optim=muon")
        assert (made.execution.micro_batch_size, made.optimizer.name) == (96, "muon") and made.seconds < 120

    def test_is_told_from_the_card_present(self):
        assert make_plan("gpu=rtx4090", on=RTX4060).trial
        assert not make_plan("gpu=rtx4090", on=RTX4090).trial
        assert not make_plan("gpu=8gb", on=RTX4090).trial

    @pytest.mark.parametrize("gpu", ["auto", "24gb", "rtx4090", "mps"])
    def test_is_an_error_without_fallback(self, gpu):
        with pytest.raises(UserError, match=r"gpu\.fallback"):
            make_plan(f"gpu={gpu}", "gpu.fallback=false")


def test_fp8_is_planned_where_the_card_has_it_and_else_falls_back_with_a_notice():
    words, hopper = ("model=gpt_large", "gpu.precision=fp8"), replace(H100, native_fp8=True)
    made = make_plan(*words, on=hopper)
    assert (made.to_dict()["precision"], made.execution.precision, made.warnings) == ("fp8", "bf16", ())
    for on, more, instead in ((T4, (), "fp16"), (hopper, ("train.seq_len=1000",), "bf16")):
        made = make_plan(*words, *more, on=on)
        assert made.to_dict()["precision"] == instead and "in place of fp8" in " ".join(made.warnings)


def test_the_default_step_follows_a_length_in_epochs():
    short, long = (
        make_plan("model=gpt_nano", f"train.epochs={epochs}").global_batch_size for epochs in (0.001, 1)
    )
    assert 64 <= long / short <= 256  # as the tokens to the power of 3/4

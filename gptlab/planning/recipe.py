"""Learning rates, weight decay and warm-up, by rule from the model and the run's length."""

from gptlab.config.schema import TrainConfig
from gptlab.model.shape import GPTShape
from gptlab.optim.optimizer import OptimizerSettings
from gptlab.optim.schedule import Schedule
from gptlab.planning.notes import Notes


def settle_optimizer(config: TrainConfig, shape: GPTShape, steps: int, notes: Notes) -> OptimizerSettings:
    optim = config.optim
    # A rate that suits random weights would undo much of what trained ones hold.
    scale, why = (0.1, "; a tenth of it, for trained weights") if config.init else (1, "")
    if optim.name == "muon":
        lr = notes.settle(
            "optim.lr", optim.lr, _rounded(0.015 * scale), "Muon's rate carries across widths" + why
        )
        embedding_lr, reason = _rounded(0.008 * scale), "usual beside Muon" + why
    else:
        by_width = _rounded(0.002 * scale * (128 / shape.d_model) ** 0.85)
        lr = notes.settle("optim.lr", optim.lr, by_width, "AdamW's rate falls with the width" + why)
        embedding_lr, reason = lr, "the same as optim.lr"
    # Decay forgets old updates over 1 / (lr × decay) steps, which should stay a fair share of the run.
    decay = _rounded(min(0.1, 1 / (0.3 * steps * lr)))
    momentum = 0.9 if steps < 1000 else 0.95
    return OptimizerSettings(
        name=optim.name,
        lr=lr,
        embedding_lr=notes.settle("optim.embedding_lr", optim.embedding_lr, embedding_lr, reason),
        weight_decay=notes.settle("optim.weight_decay", optim.weight_decay, decay, "less in long runs"),
        momentum=notes.settle("optim.momentum", optim.momentum, momentum, "longer runs average more steps"),
        betas=(optim.beta1, optim.beta2),
        clip=config.train.clip,
    )


def settle_schedule(config: TrainConfig, steps: int, notes: Notes) -> Schedule:
    optim = config.optim
    # AdamW needs time to estimate its second moment. Muon has none to estimate.
    share, most = (0.03, 50) if optim.name == "muon" else (0.1, 500)
    warmup = max(1, min(round(share * steps), most))
    reason = f"{share:.0%} of the run, up to {most} steps"
    return Schedule(
        name=optim.schedule,
        warmup_steps=notes.settle("optim.warmup", optim.warmup, warmup, reason),
        decay_fraction=optim.decay_fraction,
    )


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")

"""In a user's loop the seeds follow the host's optimizer: they step, skip and slow down with it.

So whatever the loop does between `backward` and `step`, such as accumulating or clipping, applies
to them. That optimizer never steps a seed itself, even if it was built after one had grown.
"""

import warnings
from functools import cache, partial
from traceback import walk_stack
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from esper.tolaria.optimizers import parameters_of
from esper.tolaria.seed_trainer import SeedTrainer

_FOLLOWERS: "WeakSet[Follower]" = WeakSet()
_FULL_GROUPS: WeakKeyDictionary[Optimizer, list[list[torch.Tensor]]] = WeakKeyDictionary()


class Follower:
    def __init__(self, trainer: SeedTrainer) -> None:
        self.trainer = trainer
        # An optimizer of the host goes by the position of its first parameter there.
        self.peak_rates: dict[int, float] = {}
        self.positions: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        _watch_optimizers()
        _FOLLOWERS.add(self)
        if scaler := trainer.scaler:
            vars(scaler).update(unscale_=partial(_unscale, scaler), update=partial(_update, scaler))

    def stop(self) -> None:
        _FOLLOWERS.discard(self)

    def after_step(self, optimizer: Optimizer) -> None:
        if not self._steps_the_host(optimizer):
            return
        position = self.positions[optimizer]
        rate = max(float(group.get("lr") or 0) for group in optimizer.param_groups)
        peak = self.peak_rates[position] = max(rate, self.peak_rates.get(position, 0.0))
        if getattr(optimizer, "found_inf", False):  # a fused one is called, and then skips
            self.trainer.clear_gradients()
        else:
            self.trainer.limit_rates(rate / peak if peak else 1.0)
            self.trainer.update()

    def _steps_the_host(self, optimizer: Optimizer) -> bool:
        if optimizer not in self.positions:
            held, host = set(parameters_of(optimizer)), self.trainer.model.host_parameters()
            if (position := next((n for n, p in enumerate(host) if p in held), None)) is None:
                return False
            self.positions[optimizer] = position
            vars(optimizer)["zero_grad"] = partial(_zero_grad, ref(optimizer))
            if not self.trainer.scaler and _is_called_by_a_scaler():
                warnings.warn(
                    "Your GradScaler does not unscale the seeds' gradients, so clipping will all "
                    "but stop the model. Give it to attach, as scaler=.",
                    stacklevel=1,
                )
        return True


def _is_called_by_a_scaler() -> bool:
    """A scaler leaves no other trace on an optimizer that it steps."""
    steps = (frame for frame, _ in walk_stack(None) if frame.f_code.co_name == "step")
    callers = (frame.f_locals.get("self") for frame in steps)
    return any(isinstance(each, torch.amp.GradScaler) and each.is_enabled() for each in callers)


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_hide_seeds)
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    _show_seeds(optimizer)
    for follower in [] if _is_a_seeds(optimizer) else list(_FOLLOWERS):
        follower.after_step(optimizer)


def _is_a_seeds(optimizer: Optimizer) -> bool:
    return any(optimizer in each.trainer.optimizers.by_part.values() for each in _FOLLOWERS)


def _hide_seeds(optimizer: Optimizer, *_: Any) -> None:
    """Its lists change in place, since LBFGS keeps one of them."""
    if _is_a_seeds(optimizer):
        return
    seeds = (seed for each in _FOLLOWERS for seed in each.trainer.model.seeds.values())
    reserved = {parameter for seed in seeds for parameter in seed.parameters()}
    if reserved and not reserved.isdisjoint(parameters_of(optimizer)):
        _FULL_GROUPS[optimizer] = [list(group["params"]) for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["params"][:] = [each for each in group["params"] if each not in reserved]


def _show_seeds(optimizer: Optimizer) -> None:
    for group, full in zip(optimizer.param_groups, _FULL_GROUPS.pop(optimizer, []), strict=False):
        group["params"][:] = full


def _zero_grad(reference: "ref[Any]", *args: Any, **kwargs: Any) -> None:
    """A loop that throws a batch away must throw away the seeds' gradients too."""
    optimizer: Any = reference()
    type(optimizer).zero_grad(optimizer, *args, **kwargs)
    for follower in _FOLLOWERS:
        if optimizer in follower.positions:
            follower.trainer.clear_gradients()


def _scaled_by(scaler: torch.amp.GradScaler) -> list[SeedTrainer]:
    return [each.trainer for each in _FOLLOWERS if each.trainer.scaler is scaler]


def _unscale(scaler: torch.amp.GradScaler, optimizer: Optimizer) -> None:
    """The seeds' too, and once: clipping `model.parameters()` must not meet a scaled gradient."""
    for trainer in _scaled_by(scaler):
        trainer.unscale()
    _hide_seeds(optimizer)
    try:
        type(scaler).unscale_(scaler, optimizer)
    finally:
        _show_seeds(optimizer)


def _update(scaler: torch.amp.GradScaler, *args: Any, **kwargs: Any) -> None:
    for trainer in _scaled_by(scaler):
        trainer.clear_gradients()  # any that are left are of a step that the scaler has skipped
        trainer.report_overflow()
    type(scaler).update(scaler, *args, **kwargs)

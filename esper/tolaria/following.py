"""Hooks a user's optimizer, so that modules added to the model are updated whenever it steps.

Whatever the loop does between `backward` and `step`, such as accumulating or clipping, therefore
applies to them. The user's optimizer never steps a seed itself, even if it holds one.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle, unserializable_hook

from esper.kasmina.seeds.seed import Seed
from esper.patches import callers_locals, hook_all_optimizers, unhook_all_optimizers
from esper.tolaria.optimizers import parameters_of
from esper.tolaria.seed_trainer import SeedTrainer

_UNSEEN_SCALE, _LARGEST_UNSEEN = 2.0**-40, 2.0**20  # a power of two rounds nothing
_FOLLOWERS: "WeakSet[Follower]" = WeakSet()
_FULL_GROUPS: WeakKeyDictionary[Optimizer, list[list[torch.Tensor]]] = WeakKeyDictionary()


class UnseenGradients:
    """Keeps the gradients of seeds that the model cannot see yet out of a user's total norm.

    They are stored at a tiny scale, which is undone exactly before the seeds step. So clipping,
    accumulation and `zero_grad` reach them as usual, but they never shorten the host's update.
    """

    def __init__(self) -> None:
        self._hooks: dict[torch.Tensor, RemovableHandle] = {}

    def follow(self, seeds: Iterable[Seed]) -> None:
        """From now on, scale down the gradients of just those `seeds` whose alpha is 0."""
        unseen = [each for seed in seeds if not seed.alpha for each in seed.parameters()]
        wanted = {each for each in unseen if each.requires_grad}
        for parameter in self._hooks.keys() - wanted:
            self._hooks.pop(parameter).remove()
            _rescale([parameter], 1 / _UNSEEN_SCALE)  # an accumulation may be under way
        for parameter in wanted - self._hooks.keys():
            self._hooks[parameter] = parameter.register_hook(_scaled_down)
            _rescale([parameter], _UNSEEN_SCALE)

    def restore(self) -> None:
        """Give the gradients their true size, for an update that will then clear them."""
        _rescale(self._hooks, 1 / _UNSEEN_SCALE)


@unserializable_hook  # type: ignore[untyped-decorator]
def _scaled_down(gradient: torch.Tensor) -> torch.Tensor:
    """Return a tiny multiple of a gradient, which is finite even if its seed has diverged."""
    return gradient.nan_to_num().clamp_(-_LARGEST_UNSEEN, _LARGEST_UNSEEN).mul_(_UNSEEN_SCALE)


def _rescale(parameters: Iterable[torch.Tensor], factor: float) -> None:
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.mul_(factor)


class Follower:
    """Updates the modules added to a model whenever the user's optimizer updates that model."""

    def __init__(self, trainer: SeedTrainer) -> None:
        self.trainer, self.unseen = trainer, UnseenGradients()
        # Each optimizer is identified by the index of its first parameter among the host's.
        self.peak_rates: dict[int, float] = {}
        self.positions: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        hook_all_optimizers(_hide_seeds, _after_step)
        _FOLLOWERS.add(self)
        if trainer.scaler:
            _cover_seeds(trainer.scaler)

    def stop(self) -> None:
        """Stop updating the added modules, and remove the optimizer hooks if no one needs them."""
        self.unseen.follow([])
        _FOLLOWERS.discard(self)
        if not _FOLLOWERS:
            unhook_all_optimizers()

    def after_step(self, optimizer: Optimizer) -> None:
        """Update the added modules after the model's optimizer steps, matching its rate decay."""
        if (position := self._position_of(optimizer)) is None:
            return
        rate = max(float(group.get("lr") or 0) for group in optimizer.param_groups)
        peak = self.peak_rates[position] = max(rate, self.peak_rates.get(position, 0.0))
        if getattr(optimizer, "found_inf", False):  # a fused optimizer has skipped this step
            self.trainer.clear_gradients()
        else:
            self.trainer.limit_rates(rate / peak if peak else 1.0)
            self.update()

    def update(self) -> None:
        """Step the added modules' optimizers on their gradients so far."""
        self.unseen.restore()
        self.trainer.update()

    def _position_of(self, optimizer: Optimizer) -> int | None:
        """Return the index of an optimizer's first parameter among the host's, if it has one."""
        if (position := self.positions.get(optimizer)) is None:
            held, host = set(parameters_of(optimizer)), self.trainer.model.host_parameters()
            if (position := next((n for n, p in enumerate(host) if p in held), None)) is None:
                return None
            self.positions[optimizer] = position
            _extend(optimizer, "zero_grad", partial(_zero_grad, ref(optimizer)))
            if not self.trainer.scaler and (scaler := _calling_scaler()):
                self.trainer.use_scaler(scaler)
                _cover_seeds(scaler)
        return position


def _calling_scaler() -> torch.amp.GradScaler | None:
    """Return the enabled `GradScaler` whose `step` is in the current call stack, if any is."""
    scaler = callers_locals(torch.amp.GradScaler, "step").get("self")
    return scaler if scaler is not None and scaler.is_enabled() else None


def _cover_seeds(scaler: torch.amp.GradScaler) -> None:
    """Make a scaler's `unscale_` and `update` cover the seeds of the models that it trains."""
    _extend(scaler, "unscale_", partial(_unscale, scaler))
    _extend(scaler, "update", partial(_update, scaler))


def _extend(owner: object, method: str, extension: "partial[None]") -> None:
    """Replace one object's method, once, and hand `extension` the user's replacement or None."""
    if getattr(own := vars(owner).get(method), "func", None) is not extension.func:
        vars(owner)[method] = partial(extension, own)


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    _show_seeds(optimizer)
    followers = list(_FOLLOWERS)
    for follower in [] if optimizer in _seed_optimizers(followers) else followers:
        follower.after_step(optimizer)


def _seed_optimizers(followers: Iterable[Follower]) -> list[Optimizer]:
    return [each for one in followers for each in one.trainer.optimizers.by_part.values()]


def _hide_seeds(optimizer: Optimizer, *_: Any) -> None:
    """Remove the added modules' parameters from a user's optimizer, in place (for LBFGS)."""
    if not (others := _seed_optimizers(_FOLLOWERS)) or optimizer in others:
        return
    # This runs for every batch, and hashing a tensor is many times slower than hashing its id.
    reserved = {id(each) for other in others for each in parameters_of(other)}
    if not all(reserved.isdisjoint(map(id, group["params"])) for group in optimizer.param_groups):
        _FULL_GROUPS[optimizer] = [list(group["params"]) for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["params"][:] = [each for each in group["params"] if id(each) not in reserved]


def _show_seeds(optimizer: Optimizer) -> None:
    for group, full in zip(optimizer.param_groups, _FULL_GROUPS.pop(optimizer, []), strict=False):
        group["params"][:] = full


def _zero_grad(reference: "ref[Any]", own: Any, *args: Any, **kwargs: Any) -> None:
    """Run an optimizer's `zero_grad`, and clear the added modules' gradients as well."""
    optimizer: Any = reference()
    (own or partial(type(optimizer).zero_grad, optimizer))(*args, **kwargs)
    for follower in _FOLLOWERS:
        if optimizer in follower.positions:
            follower.trainer.clear_gradients()


def _scaled_by(scaler: torch.amp.GradScaler) -> list[SeedTrainer]:
    return [each.trainer for each in _FOLLOWERS if each.trainer.scaler is scaler]


def _unscale(scaler: torch.amp.GradScaler, own: Any, optimizer: Optimizer) -> None:
    """Run `GradScaler.unscale_`, and unscale the added modules' gradients too, exactly once."""
    for trainer in _scaled_by(scaler):
        trainer.unscale()
    _hide_seeds(optimizer)
    try:
        (own or partial(type(scaler).unscale_, scaler))(optimizer)
    finally:
        _show_seeds(optimizer)


def _update(scaler: torch.amp.GradScaler, own: Any, *args: Any, **kwargs: Any) -> None:
    for trainer in _scaled_by(scaler):
        trainer.clear_gradients()  # left over if the scaler skipped the step
        trainer.report_overflow()
    (own or partial(type(scaler).update, scaler))(*args, **kwargs)

"""Policies that users write, and the check of what they decide."""

import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from esper.config import POLICY_KINDS, PolicyConfig
from esper.config.registry import FEATURES, POLICIES, SLOT_FEATURES, Maker, named_by
from esper.errors import ConfigError, users_code
from esper.leyline.actions import ARGUMENTS, FactoredAction, TamiyoDecision
from esper.leyline.reports import Reports
from esper.leyline.signals import TrainingSignals
from esper.leyline.slots import SLOT_ORDER
from esper.tamiyo.masks import ActionMasks, why_illegal
from esper.tamiyo.policy import HostSpec, PolicyFactory, TamiyoPolicy
from esper.tamiyo.recipes import parse_action
from esper.tamiyo.shipped import SHIPPED
from esper.tamiyo.space import ActionSpace


def register_policy(name: str) -> Callable[[Maker], Maker]:
    """Add a policy of your own.

    Args:
        name: What `policy=` calls it.

    Returns:
        A decorator, for a class with `decide(signals, reports, masks)`. One is built for each
        episode, from `policy.kwargs`, and from `rng_seed` and `blueprints` if it takes them.
    """
    return POLICIES.register(name, [*POLICY_KINDS, *SHIPPED])


def build(host: HostSpec, settings: PolicyConfig) -> PolicyFactory:
    new = POLICIES.configured(settings.name, settings.kwargs, POLICY_KINDS)
    factory = partial(_built, new, settings.name, host.space)
    factory(0)  # so that a mistake shows before anything is written
    return factory


def copies_of(policy: TamiyoPolicy, host: HostSpec) -> PolicyFactory:
    """Each episode gets its own, since a policy remembers."""
    return partial(_built, partial(deepcopy, policy), type(policy).__name__, host.space)


def _built(new: "partial[Any]", name: str, space: ActionSpace, rng_seed: int) -> TamiyoPolicy:
    offered = named_by(new, {"rng_seed": rng_seed, "blueprints": space.blueprints})
    with users_code(f"The policy {name} cannot be built"):
        policy = new(**offered | new.keywords)
    if not isinstance(policy, TamiyoPolicy):
        raise ConfigError(f"The policy {name} needs a method decide(signals, reports, masks).")
    return _Checked(policy, name, space)


@dataclass
class _Checked:
    policy: TamiyoPolicy
    name: str
    space: ActionSpace

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        decision: object = self.policy.decide(signals, reports, masks)
        if isinstance(decision, FactoredAction):
            decision = TamiyoDecision(decision, f"by {self.name}")
        about = f"At step {signals.metrics.step}, the policy {self.name}"
        if not isinstance(decision, TamiyoDecision):
            raise ConfigError(f"{about} returned {decision!r}. To wait, return FactoredAction().")
        heads = ("op", *ARGUMENTS.get(decision.action.op, ()))
        parts = {head: value for head, value in asdict(decision.action).items() if head in heads}
        try:
            action = parse_action(parts, self.space)
        except ValueError as error:
            raise ConfigError(f"{about} chose an unknown action: {error}.") from None
        if reason := why_illegal(action, signals, reports, masks):
            raise ConfigError(f"{about} chose an illegal action: {reason}. Ask masks.allows first.")
        return replace(decision, action=action)


def register_feature(name: str, *, per_slot: bool = False) -> Callable[[Maker], Maker]:
    """Add a feature of your own, for Tamiyo's network to read.

    Args:
        name: What `features.names` calls it.
        per_slot: Whether there is one value for each slot, and not one for the host.

    Returns:
        A decorator, for a function that gives a number. It takes the signals, and then every
        slot's report or, if `per_slot`, one slot's. It takes `features.kwargs.NAME` by name.
    """
    own, other = (SLOT_FEATURES, FEATURES) if per_slot else (FEATURES, SLOT_FEATURES)
    add = own.register(name)
    other.pop(name, None)
    return add


@dataclass(frozen=True)
class UsersFeature:
    """It carries its function, since a worker may not have imported what registers that."""

    name: str
    read: Callable[[TrainingSignals, Any], float]
    slot: str | None = None

    def __call__(self, signals: TrainingSignals, reports: Reports) -> float:
        if self.slot and self.slot not in reports:
            return 0.0
        with users_code(f"The feature {self.name} fails at step {signals.metrics.step}"):
            seen = reports[self.slot] if self.slot else reports
            value, again = (float(self.read(signals, seen)) for _ in range(2))
        # It is read once to act and again to learn, so one with a memory would teach falsehoods.
        if math.isfinite(value) and value != again:
            raise ConfigError(
                f"The feature {self.name} gave {value:g} and then {again:g} for the same step. "
                "It must depend on its arguments alone."
            )
        return value

    def __str__(self) -> str:
        return f"{self.slot}.{self.name}" if self.slot else self.name


def users_features(chosen: Mapping[str, Mapping[str, Any]]) -> list[UsersFeature]:
    """From the settings of each, by its name."""
    found = []
    for name, kwargs in chosen.items():
        if name in SLOT_FEATURES:
            read = SLOT_FEATURES.configured(name, kwargs)
            found += [UsersFeature(name, read, slot) for slot in SLOT_ORDER]
        else:
            found.append(UsersFeature(name, FEATURES.configured(name, kwargs, SLOT_FEATURES)))
    return found

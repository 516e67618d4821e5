"""This module registers the policies and features that users write, and checks their output."""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from esper.config import POLICY_KINDS, PolicyConfig
from esper.config.registry import FEATURES, POLICIES, SLOT_FEATURES, Maker, named_by
from esper.errors import ConfigError, users_code
from esper.leyline.actions import ARGUMENTS, WAKING, FactoredAction, TamiyoDecision
from esper.leyline.reports import Reports
from esper.leyline.signals import TrainingSignals
from esper.leyline.slots import SLOT_ORDER
from esper.tamiyo.masks import ActionMasks, why_illegal
from esper.tamiyo.policy import SHIPPED, HostSpec, PolicyFactory, Starter, TamiyoPolicy, starter_of
from esper.tamiyo.recipes import parse_action
from esper.tamiyo.space import ActionSpace


def register_policy(name: str) -> Callable[[Maker], Maker]:
    """Register a policy of your own under a name.

    Args:
        name: What `policy=` calls it.

    Returns:
        A decorator, for a class with `decide(signals, reports, masks)`. One is built for each
        episode, from `policy.kwargs`, and from `rng_seed` and `blueprints` if it takes them.
    """
    return POLICIES.register(name, [*POLICY_KINDS, *SHIPPED])


def build(host: HostSpec, settings: PolicyConfig) -> PolicyFactory:
    """Return the factory for a policy that a user has registered."""
    new = POLICIES.configured(settings.name, settings.kwargs, POLICY_KINDS)
    factory = partial(_build_checked, new, settings.name, host.space)
    factory(0)  # so that a mistake shows before anything is written
    return factory


def copies_of(policy: TamiyoPolicy, host: HostSpec) -> PolicyFactory:
    """Return a factory that gives each episode its own copy of a policy, which may hold state."""
    return partial(_build_checked, partial(deepcopy, policy), type(policy).__name__, host.space)


def _build_checked(
    new: "partial[Any]", name: str, space: ActionSpace, rng_seed: int
) -> TamiyoPolicy:
    """Build a user's policy, and wrap it so that its decisions are checked."""
    offered = named_by(new, {"rng_seed": rng_seed, "blueprints": space.blueprints})
    with users_code(f"The policy {name} cannot be built"):
        policy = new(**offered | new.keywords)
    if not isinstance(policy, TamiyoPolicy):
        raise ConfigError(f"The policy {name} needs a method decide(signals, reports, masks).")
    return _CheckedPolicy(policy, name, space)


@dataclass
class _CheckedPolicy:
    """This wraps a user's policy, and raises `ConfigError` for a malformed or illegal action."""

    policy: TamiyoPolicy
    name: str
    space: ActionSpace

    @property
    def starting_rung(self) -> Starter | None:
        """This is the user's own choice of a starting size, if their policy makes one."""
        return starter_of(self.policy)

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        """Ask the user's policy for a decision, and check it before returning it."""
        decision: object = self.policy.decide(signals, reports, masks)
        if isinstance(decision, FactoredAction):
            decision = TamiyoDecision(decision, f"by {self.name}")
        about = f"At step {signals.metrics.step}, the policy {self.name}"
        if not isinstance(decision, TamiyoDecision):
            raise ConfigError(f"{about} returned {decision!r}. To wait, return FactoredAction().")
        heads = ("op", *ARGUMENTS.get(decision.action.op, ()))
        parts = {head: value for head, value in asdict(decision.action).items() if head in heads}
        try:
            action = WAKING if decision.action.wakes else parse_action(parts, self.space)
        except ValueError as error:
            raise ConfigError(f"{about} chose an unknown action: {error}.") from None
        if reason := why_illegal(action, signals, reports, masks):
            raise ConfigError(f"{about} chose an illegal action: {reason}. Ask masks.allows first.")
        return replace(decision, action=action)


def register_feature(name: str, *, per_slot: bool = False) -> Callable[[Maker], Maker]:
    """Return a decorator that registers your function as an extra input to a learned policy.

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
    """This computes a user's observation feature, and checks that it is deterministic.

    It holds the function itself, since a worker may not have imported the module that registers it.
    """

    name: str
    read: Callable[[TrainingSignals, Any], float]
    slot: str | None = None

    def __call__(self, signals: TrainingSignals, reports: Reports) -> float:
        if self.slot and self.slot not in reports:
            return 0.0
        with users_code(f"The feature {self.name} fails at step {signals.metrics.step}"):
            seen = reports[self.slot] if self.slot else reports
            value, again = (float(self.read(signals, seen)) for _ in range(2))
        # A feature is computed once to act and again to learn, and PPO needs the two to agree.
        if math.isfinite(value) and value != again:
            raise ConfigError(
                f"The feature {self.name} gave {value:g} and then {again:g} for the same step. "
                "It must depend on its arguments alone."
            )
        return value

    def for_slot(self, slot: str) -> "UsersFeature":
        """Return the same feature of another slot, or itself if it is a feature of the host."""
        return replace(self, slot=slot) if self.slot else self

    def __str__(self) -> str:
        return f"{self.slot}.{self.name}" if self.slot else self.name


def users_features(
    chosen: Mapping[str, Mapping[str, Any]], slots: Sequence[str] = SLOT_ORDER
) -> list[UsersFeature]:
    """Return the user-defined policy input features that `chosen` names, with their settings."""
    found = []
    for name, kwargs in chosen.items():
        if name in SLOT_FEATURES:
            read = SLOT_FEATURES.configured(name, kwargs)
            found += [UsersFeature(name, read, slot) for slot in slots]
        else:
            found.append(UsersFeature(name, FEATURES.configured(name, kwargs, SLOT_FEATURES)))
    return found

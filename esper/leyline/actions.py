"""This module defines the actions that a policy can choose, and the values of their arguments."""

from dataclasses import dataclass
from enum import StrEnum


class LifecycleOp(StrEnum):
    """A policy may do nothing, or add, blend in, rescale, make permanent or remove a module.

    It is WAIT, GERMINATE, ADVANCE, SET_ALPHA_TARGET, FOSSILIZE or PRUNE.
    """

    WAIT = "WAIT"
    GERMINATE = "GERMINATE"
    ADVANCE = "ADVANCE"
    SET_ALPHA_TARGET = "SET_ALPHA_TARGET"
    FOSSILIZE = "FOSSILIZE"
    PRUNE = "PRUNE"


class BlendStyle(StrEnum):
    """This enum lists the ways to mix an added module's output into the model's activations."""

    LINEAR_ADD = "LINEAR_ADD"
    SIGMOID_ADD = "SIGMOID_ADD"
    LINEAR_MULTIPLY = "LINEAR_MULTIPLY"
    GATED_GATE = "GATED_GATE"


class AlphaCurve(StrEnum):
    """This enum lists the curves along which an added module's output is faded in or out."""

    LINEAR = "linear"
    COSINE = "cosine"
    SIGMOID = "sigmoid"


WAKE = "wake"  # the blueprint that stands for the model's own dormant parts
TEMPOS = (3, 5, 8)
AT_ONCE = 0  # the tempo that skips both training unseen and blending
QUICK_TEMPOS = (AT_ONCE, 1, 2)  # for short runs; no network's head has these
ALPHA_TARGETS = (0.5, 0.7, 1.0)
ALPHA_SPEEDS = (0, 3, 5, 8)

# These are the fields of an action that each op reads. The others keep their defaults.
ARGUMENTS: dict[LifecycleOp, tuple[str, ...]] = {
    LifecycleOp.WAIT: (),
    LifecycleOp.GERMINATE: ("slot", "blueprint", "style", "tempo", "alpha_target"),
    LifecycleOp.ADVANCE: ("slot",),
    LifecycleOp.SET_ALPHA_TARGET: ("slot", "style", "alpha_target", "alpha_speed", "alpha_curve"),
    LifecycleOp.FOSSILIZE: ("slot",),
    LifecycleOp.PRUNE: ("slot", "alpha_speed", "alpha_curve"),
}


@dataclass(frozen=True, slots=True)
class FactoredAction:
    """An action is a policy's choice for one step, such as adding a module, with its arguments.

    Each op reads only some of the fields. An enum's value may be given as text.

    Attributes:
        op: What to do.
        slot: The slot to act on. WAIT needs none.
        blueprint: The kind of seed to germinate. With `wake` and no slot, GERMINATE instead wakes
            the model's own dormant parts, up to the next rung of its ladder.
        style: How the seed joins the host: LINEAR_ADD, SIGMOID_ADD, LINEAR_MULTIPLY or GATED_GATE.
        tempo: Steps to blend a new seed in: 3, 5 or 8; or 1 or 2; or 0, which also skips TRAINING.
        alpha_target: The seed's weight once it has settled: 0.5, 0.7 or 1.0.
        alpha_speed: Steps to a new target, or to fade out in: 0, 3, 5 or 8.
        alpha_curve: The shape of that change in alpha: linear, cosine or sigmoid.
    """

    op: LifecycleOp = LifecycleOp.WAIT
    slot: str = ""
    blueprint: str = ""
    style: BlendStyle = BlendStyle.SIGMOID_ADD
    tempo: int = 5
    alpha_target: float = 1.0
    alpha_speed: int = 0
    alpha_curve: AlphaCurve = AlphaCurve.LINEAR

    @property
    def wakes(self) -> bool:
        """This tells whether the action wakes dormant blocks or channels, and adds no module."""
        return self.op == LifecycleOp.GERMINATE and self.blueprint == WAKE and not self.slot

    def to_dict(self) -> dict[str, str | float]:
        """Return the operation and its relevant arguments as a dict of strings and numbers."""
        arguments = ("blueprint",) if self.wakes else ARGUMENTS[self.op]
        values = {name: getattr(self, name) for name in ("op", *arguments)}
        return {k: v.value if isinstance(v, StrEnum) else v for k, v in values.items()}


WAKING = FactoredAction(LifecycleOp.GERMINATE, blueprint=WAKE)


@dataclass(frozen=True, slots=True)
class TamiyoDecision:
    """A decision is the action that a policy chose, with its reason and its probability.

    Attributes:
        action: The action to take.
        reason: Why the policy chose it, in a few words.
        confidence: The probability that the policy gave its op.
        log_prob: The log-probability of the whole action; 0 for a deterministic policy.
    """

    action: FactoredAction
    reason: str
    confidence: float = 1.0
    log_prob: float = 0.0

"""What a policy can ask for."""

from dataclasses import dataclass
from enum import StrEnum


class LifecycleOp(StrEnum):
    """What an action does: WAIT, GERMINATE, ADVANCE, SET_ALPHA_TARGET, FOSSILIZE or PRUNE."""

    WAIT = "WAIT"
    GERMINATE = "GERMINATE"
    ADVANCE = "ADVANCE"
    SET_ALPHA_TARGET = "SET_ALPHA_TARGET"
    FOSSILIZE = "FOSSILIZE"
    PRUNE = "PRUNE"


class BlendStyle(StrEnum):
    LINEAR_ADD = "LINEAR_ADD"
    SIGMOID_ADD = "SIGMOID_ADD"
    LINEAR_MULTIPLY = "LINEAR_MULTIPLY"
    GATED_GATE = "GATED_GATE"


class AlphaCurve(StrEnum):
    LINEAR = "linear"
    COSINE = "cosine"
    SIGMOID = "sigmoid"


TEMPOS = (3, 5, 8)
ALPHA_TARGETS = (0.5, 0.7, 1.0)
ALPHA_SPEEDS = (0, 3, 5, 8)

# The parts of an action that each op reads. The others keep their defaults.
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
    """A policy's move. Each op reads only some heads, and a name may be given as text.

    Attributes:
        op: What to do.
        slot: Where, unless the op is WAIT.
        blueprint: What to germinate.
        style: How the seed joins the host: LINEAR_ADD, SIGMOID_ADD, LINEAR_MULTIPLY or GATED_GATE.
        tempo: Steps to blend a new seed in: 3, 5 or 8.
        alpha_target: The seed's weight once it has settled: 0.5, 0.7 or 1.0.
        alpha_speed: Steps to a new target, or to fade out in: 0, 3, 5 or 8.
        alpha_curve: The shape of that move: linear, cosine or sigmoid.
    """

    op: LifecycleOp = LifecycleOp.WAIT
    slot: str = ""
    blueprint: str = ""
    style: BlendStyle = BlendStyle.SIGMOID_ADD
    tempo: int = 5
    alpha_target: float = 1.0
    alpha_speed: int = 0
    alpha_curve: AlphaCurve = AlphaCurve.LINEAR

    def to_dict(self) -> dict[str, str | float]:
        """The op and the parts that it reads, as plain values."""
        values = {name: getattr(self, name) for name in ("op", *ARGUMENTS[self.op])}
        return {k: v.value if isinstance(v, StrEnum) else v for k, v in values.items()}


@dataclass(frozen=True, slots=True)
class TamiyoDecision:
    """An action, with what the run's log says about it.

    Attributes:
        action: The move.
        reason: Why, in a few words.
        confidence: The chance that the policy gave its op.
        log_prob: Of the whole action; 0 for a policy that leaves nothing to chance.
    """

    action: FactoredAction
    reason: str
    confidence: float = 1.0
    log_prob: float = 0.0

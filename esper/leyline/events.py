"""The one stream of events that the console, TensorBoard and any other sink read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from esper.leyline.actions import FactoredAction
from esper.leyline.traces import PairedEpisode


@dataclass(frozen=True)
class RoundRecord:
    """One entry of a run's history. Gain, quality, params and FLOPs are means over episodes."""

    round: int
    gain: float
    quality: float
    params: float
    train_samples: int
    seconds: float
    measure: str = "accuracy"  # what `quality` is; see Measure
    train_flops: float | None = None  # None in a run of format 1
    twin_flops: float | None = None


@dataclass(frozen=True)
class RanOn:
    device: str | None  # its kind; None if that was not recorded
    kernels: str  # torch, or the instruction set of the fused ones

    def __str__(self) -> str:
        return f"{self.device} with {self.kernels} kernels"


def last_rounds(history: Sequence[RoundRecord]) -> Sequence[RoundRecord]:
    """The rounds that a run is judged by: the last 10, or the second half of a shorter run."""
    return history[max(len(history) - 10, len(history) // 2) :]


def final_gain(history: Sequence[RoundRecord]) -> float:
    return fmean(record.gain for record in last_rounds(history))


def compute_factor(records: Sequence[RoundRecord]) -> float | None:
    """What the hosts of these rounds spent, as a multiple of what their twins did."""
    twins = sum(record.twin_flops or 0 for record in records)
    return sum(record.train_flops or 0 for record in records) / twins if twins else None


@dataclass(frozen=True)
class Transition:
    env: int
    step: int
    action: FactoredAction
    old_log_prob: float
    new_log_prob: float


@dataclass(frozen=True)
class RatioExplosionDiagnostic:
    worst: tuple[Transition, ...] = ()  # those whose probability moved the most, worst first


@dataclass(frozen=True)
class Update:
    """What PPO did with a round. Empty for a policy that does not learn."""

    stats: Mapping[str, float] = field(default_factory=dict)
    diagnostic: RatioExplosionDiagnostic = field(default_factory=RatioExplosionDiagnostic)


@dataclass(frozen=True)
class RunStarted:
    """The first event of a run, and of each resume.

    Attributes:
        settings: Under their command-line names.
        run_dir: The run's folder.
        history: A record of each round so far.
    """

    settings: Mapping[str, Any]
    run_dir: Path
    data: str  # what was found
    placement: str
    history: Sequence[RoundRecord]


@dataclass(frozen=True)
class RoundFinished:
    """The event after a round's update, before its checkpoint.

    Attributes:
        record: Its entry in the history: `round`, `gain`, `quality`, `params` and more.
        rewards: By environment, part and step.
        stats: The learner's figures.
    """

    record: RoundRecord
    episodes: Sequence[PairedEpisode]
    rewards: Sequence[Mapping[str, Sequence[float]]]
    stats: Mapping[str, float]


@dataclass(frozen=True)
class Anomaly:
    """The event for an update of PPO's that looks wrong.

    Attributes:
        round: Its round.
        kind: `ratio`, `not_finite`, `entropy` or `explained_variance`.
        message: What was seen.
    """

    round: int
    kind: str
    message: str
    diagnostic: RatioExplosionDiagnostic | None = None


@dataclass(frozen=True)
class Notice:
    """The event for a warning, such as a lost worker. It has a `message`."""

    message: str


@dataclass(frozen=True)
class Progress:
    """How a warm start is going. It is for the console, and no callback gets it."""

    message: str


@dataclass(frozen=True)
class RunFinished:
    """The last event of a run that did not fail. It has `history` and `run_dir`."""

    history: Sequence[RoundRecord]
    run_dir: Path


Event = RunStarted | RoundFinished | Anomaly | Notice | Progress | RunFinished
Sink = Callable[[Event], None]

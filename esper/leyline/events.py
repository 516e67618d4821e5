"""This module defines the events that a run sends to the console, TensorBoard and callbacks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from esper.leyline.actions import FactoredAction
from esper.leyline.traces import PairedEpisode


@dataclass(frozen=True)
class RoundRecord:
    """This summarises one PPO iteration (a round): its episodes' mean results and compute cost.

    Gain, quality, params and FLOPs are means over the round's episodes.
    """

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
    """This records the device and the kernels that a run used, which affect numerical results."""

    device: str | None  # such as cpu or cuda; None if that was not recorded
    kernels: str  # torch, or the instruction set of the fused ones

    def __str__(self) -> str:
        return f"{self.device} with {self.kernels} kernels"


def last_rounds(history: Sequence[RoundRecord]) -> Sequence[RoundRecord]:
    """Return the last 10 PPO iterations' records, or the last half of them if that is fewer."""
    return history[max(len(history) - 10, len(history) // 2) :]


def final_gain(history: Sequence[RoundRecord]) -> float:
    """Return a run's score: how far grown models beat ungrown ones in its last PPO iterations."""
    return fmean(record.gain for record in last_rounds(history))


def compute_factor(records: Sequence[RoundRecord]) -> float | None:
    """Return training FLOPs with added modules divided by FLOPs without, or None if unknown."""
    twins = sum(record.twin_flops or 0 for record in records)
    return sum(record.train_flops or 0 for record in records) / twins if twins else None


@dataclass(frozen=True)
class Transition:
    """This records one action's log-probability before and after a PPO update."""

    env: int
    step: int
    action: FactoredAction
    old_log_prob: float
    new_log_prob: float


@dataclass(frozen=True)
class RatioExplosionDiagnostic:
    """This lists the actions whose probability changed most in a PPO update."""

    worst: tuple[Transition, ...] = ()  # the largest change comes first


@dataclass(frozen=True)
class Update:
    """This holds the statistics of one PPO update. It is empty for a policy that does not learn."""

    stats: Mapping[str, float] = field(default_factory=dict)
    diagnostic: RatioExplosionDiagnostic = field(default_factory=RatioExplosionDiagnostic)


@dataclass(frozen=True)
class RunStarted:
    """This event is sent when a run starts, and each time that it resumes.

    Attributes:
        settings: The run's settings, under their command-line names.
        run_dir: The run's folder.
        history: A record of each round so far.
    """

    settings: Mapping[str, Any]
    run_dir: Path
    data: str  # a description of the data set
    placement: str
    history: Sequence[RoundRecord]


@dataclass(frozen=True)
class RoundFinished:
    """This event reports a round's (PPO iteration's) results, after the policy update.

    Attributes:
        record: The round's entry in the history: `round`, `gain`, `quality`, `params` and more.
        rewards: The rewards, indexed by environment, reward component and step.
        stats: The statistics of the policy update.
    """

    record: RoundRecord
    episodes: Sequence[PairedEpisode]
    rewards: Sequence[Mapping[str, Sequence[float]]]
    stats: Mapping[str, float]


@dataclass(frozen=True)
class Anomaly:
    """This event is sent when the statistics of a PPO update look wrong.

    Attributes:
        round: The round of the update.
        kind: `ratio`, `not_finite`, `entropy` or `explained_variance`.
        message: What was seen.
    """

    round: int
    kind: str
    message: str
    diagnostic: RatioExplosionDiagnostic | None = None


@dataclass(frozen=True)
class Notice:
    """This event carries a warning, such as the loss of a worker, in its `message`."""

    message: str


@dataclass(frozen=True)
class Progress:
    """This event tells the console how far the policy's pretraining (warm start) has got."""

    message: str


@dataclass(frozen=True)
class RunFinished:
    """This event is sent when a run ends without an error. It has `history` and `run_dir`."""

    history: Sequence[RoundRecord]
    run_dir: Path


Event = RunStarted | RoundFinished | Anomaly | Notice | Progress | RunFinished
Sink = Callable[[Event], None]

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
    """One entry of a run's history. Gain, quality and params are means over the environments."""

    round: int
    gain: float
    quality: float
    params: float
    train_samples: int
    seconds: float
    measure: str = "accuracy"  # what `quality` is; see Measure


def last_rounds(history: Sequence[RoundRecord]) -> Sequence[RoundRecord]:
    """The rounds that a run is judged by: the last 10, or the second half of a shorter run."""
    return history[max(len(history) - 10, len(history) // 2) :]


def final_gain(history: Sequence[RoundRecord]) -> float:
    return fmean(record.gain for record in last_rounds(history))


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
    settings: Mapping[str, Any]  # under their command-line names
    run_dir: Path
    data: str  # what was found
    placement: str
    history: Sequence[RoundRecord]  # not empty when the run is resumed


@dataclass(frozen=True)
class RoundFinished:
    record: RoundRecord
    episodes: Sequence[PairedEpisode]
    rewards: Sequence[Mapping[str, Sequence[float]]]  # by environment, part and step
    stats: Mapping[str, float]


@dataclass(frozen=True)
class Anomaly:
    round: int
    kind: str  # ratio, not_finite, entropy or explained_variance
    message: str
    diagnostic: RatioExplosionDiagnostic | None = None


@dataclass(frozen=True)
class Notice:
    message: str


@dataclass(frozen=True)
class RunFinished:
    history: Sequence[RoundRecord]
    run_dir: Path


Event = RunStarted | RoundFinished | Anomaly | Notice | RunFinished
Sink = Callable[[Event], None]

"""The one stream of events that the console, TensorBoard and any other sink read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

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


def last_rounds(history: Sequence[RoundRecord]) -> Sequence[RoundRecord]:
    """The rounds that a run is judged by: the last 10, or the second half of a shorter run."""
    return history[max(len(history) - 10, len(history) // 2) :]


def final_gain(history: Sequence[RoundRecord]) -> float:
    return fmean(record.gain for record in last_rounds(history))


@dataclass(frozen=True)
class RunStarted:
    settings: Mapping[str, Any]  # under their command-line names
    run_dir: Path
    placement: str


@dataclass(frozen=True)
class RoundFinished:
    record: RoundRecord
    episodes: Sequence[PairedEpisode]
    rewards: Sequence[Sequence[float]]  # by environment, then by step
    update: Mapping[str, float]  # PPO's statistics; empty for a policy that does not learn


@dataclass(frozen=True)
class Notice:
    message: str


@dataclass(frozen=True)
class RunFinished:
    history: Sequence[RoundRecord]
    run_dir: Path


Event = RunStarted | RoundFinished | Notice | RunFinished
Sink = Callable[[Event], None]

"""This module stores and reads recorded training runs.

A host is recorded under every plan of a small set, and again with other random seeds. A run is
stored as the changes from each state to the next, which are few.
"""

import json
import lzma
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from esper.errors import ConfigError
from esper.files import check_format, write_atomically
from esper.leyline.actions import FactoredAction, LifecycleOp
from esper.leyline.measures import Measure
from esper.leyline.plain_values import PLAIN
from esper.leyline.reports import Metrics, Reports, Rung, SeedStateReport, rent
from esper.leyline.signals import StepMetrics
from esper.leyline.traces import EpisodeTrace, HostState

RECORDED_FORMAT = 1
DIGITS = 5  # significant ones, of each measurement
Changes = dict[str, Any]  # of a dataclass's plain form: the new values, nested as they are there


@dataclass(frozen=True)
class Run:
    """A run is one plan's outcome on a host.

    Attributes:
        start: The rung at which it started.
        actions: By step, what it did besides waiting.
        states: How each state differs from the one before, or the first from the host's own.
    """

    start: int
    actions: dict[int, FactoredAction]
    states: list[Changes]
    validation: Metrics
    test: Metrics
    params: int


@dataclass(frozen=True, eq=False)
class RecordedHost:
    """This holds everything that was recorded of one model on one budget.

    Attributes:
        name: Its family and number.
        split: `train`, or `test` if its family is held out.
        about: Its architecture and data, in words.
        ladder: Its sizes, the whole model first.
        metrics: The whole model's first measurements. Each run's first state is stored against it.
        reports: Its empty slots, which offer only the seeds that were recorded.
        stored_repeats: For each random seed, the plain form of a `Run` for each plan.
    """

    name: str
    split: str
    about: str
    measure: Measure
    ladder: tuple[Rung, ...]
    metrics: StepMetrics
    reports: dict[str, SeedStateReport]
    stored_repeats: list[Any]

    @property
    def family(self) -> str:
        """This is the kind of model, such as `cnn`."""
        return self.name.partition("/")[0]

    @cached_property
    def repeats(self) -> list[list[Run]]:
        """These are the runs of each random seed, in one order of plans, with the twin first."""
        return PLAIN.structure(self.stored_repeats, list[list[Run]])

    def gains(self, repeat: int, rent_weight: float) -> list[float]:
        """Return each plan's validation gain over the twin, with one of the random seeds."""
        twin, *_ = runs = self.repeats[repeat]
        return [
            run.validation.quality
            - twin.validation.quality
            - rent(run.params, twin.params, rent_weight)
            for run in runs
        ]

    def changed(
        self, metrics: StepMetrics, reports: Reports, changes: Changes
    ) -> tuple[StepMetrics, Reports]:
        """Return the measurements and slots of the state that follows the given ones."""
        slots = {
            slot: PLAIN.structure(_merged(PLAIN.unstructure(reports[slot]), own), SeedStateReport)
            for slot, own in changes.get("reports", {}).items()
        }
        return replace(metrics, **changes.get("metrics", {})), {**reports, **slots}


@dataclass(frozen=True)
class Recording:
    """A recording is a set of hosts, with the commit and the fingerprint of their code."""

    commit: str | None
    code: str
    hosts: list[RecordedHost]


def recorded_host(
    name: str, split: str, about: str, repeats: Sequence[Sequence[EpisodeTrace]]
) -> RecordedHost:
    """Return the record of a host, from its traces by random seed and plan, the twin's first."""
    twin, actions = (
        repeats[0][0],
        (each for trace in repeats[0] for each in _actions(trace).values()),
    )
    seeds = {(each.slot, each.blueprint) for each in actions}
    ladder = max((trace.states[0].signals.metrics.ladder for trace in repeats[0]), key=len)
    first = twin.states[0]
    reports = {slot: with_only(seeds, report) for slot, report in first.reports.items()}
    runs = [[PLAIN.unstructure(_run(trace, first)) for trace in own] for own in repeats]
    metrics = first.signals.metrics
    return RecordedHost(name, split, about, twin.measure, ladder, metrics, reports, _rounded(runs))


def with_only(seeds: set[tuple[str, str]], report: SeedStateReport) -> SeedStateReport:
    """Return a slot's report in which only the given pairs of a slot and a blueprint are legal."""
    kept = [name for name in report.candidates if (report.slot, name) in seeds]
    return replace(
        report,
        prices={name: report.prices[name] for name in kept},
        candidates={name: report.candidates[name] for name in kept},
        barred=(*report.barred, *(name for name in report.prices if name not in kept)),
    )


def write_recording(recording: Recording, path: Path) -> None:
    """Write a recording as JSON, compressed by xz."""
    content = {"format": RECORDED_FORMAT, **PLAIN.unstructure(recording)}
    write_atomically(path, lzma.compress(json.dumps(content, separators=(",", ":")).encode()))


def read_recording(path: Path) -> Recording:
    """Read a recording, or raise `ConfigError` if the file is not one."""
    try:
        content = json.loads(lzma.decompress(path.read_bytes()))
        check_format(content["format"], RECORDED_FORMAT, path)
    except (OSError, lzma.LZMAError, json.JSONDecodeError, KeyError) as error:
        raise ConfigError(f"{path} cannot be read as recorded runs: {error}") from None
    return PLAIN.structure(content, Recording)


def _actions(trace: EpisodeTrace) -> dict[int, FactoredAction]:
    actions = enumerate(step.decision.action for step in trace.steps)
    return {step: action for step, action in actions if action.op is not LifecycleOp.WAIT}


def _run(trace: EpisodeTrace, first: HostState) -> Run:
    def plain(state: HostState) -> Changes:
        metrics = replace(state.signals.metrics, ladder=())  # the host has it
        return PLAIN.unstructure({"metrics": metrics, "reports": dict(state.reports)})  # type: ignore[no-any-return]

    assert trace.test
    states = [plain(state) for state in (first, *trace.states)]
    changes = list(map(_changes, states, states[1:]))
    return Run(trace.start, _actions(trace), changes, trace.validation, trace.test, trace.params)


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> Changes:
    return {
        key: _changes(before[key], value) if isinstance(value, dict) else value
        for key, value in after.items()
        if value != before[key]
    }


def _merged(before: Mapping[str, Any], changes: Changes) -> dict[str, Any]:
    return {
        **before,
        **{k: _merged(before[k], v) if isinstance(v, dict) else v for k, v in changes.items()},
    }


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_rounded, value))
    return float(f"{value:.{DIGITS}g}") if isinstance(value, float) else value

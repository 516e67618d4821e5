"""This module logs policy actions, added modules' stages and PPO anomalies in `events.jsonl`."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from esper.errors import note_once
from esper.files import cannot_write
from esper.leyline.events import Anomaly, Event, Notice, RoundFinished, RunStarted
from esper.leyline.traces import PairedEpisode
from esper.nissa.timeline import timeline_of
from esper.runs.folder import EVENTS_FILE

EVENTS_FORMAT = 1

Line = dict[str, Any]


def read_events(run_dir: Path) -> Iterator[tuple[int, Line]]:
    """Yield each valid line of a run's log with its end offset, and skip damaged lines."""
    path, end, damaged = run_dir / EVENTS_FILE, 0, []
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, raw in enumerate(file, start=1):
            end += len(raw)
            if not raw.endswith(b"\n"):  # cut off by a crash, or still being written
                break
            if line := _parsed(raw):
                yield end, line
            elif raw.strip():
                damaged.append(number)
    if damaged:
        others = f" and {len(damaged) - 1:,} more" if damaged[1:] else ""
        note_once(f"warning: skipped line {damaged[0]:,}{others} of {path}, as damaged.")


def _parsed(raw: bytes) -> Line | None:
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        line: Line = json.loads(raw)
        if isinstance(line["event"], str) and isinstance(line["round"], int):
            return line
    return None


class EventLog:
    """This class appends a run's events to `events.jsonl`, whose format is in docs/files.md."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir, self._round = run_dir, 0
        self._file = (run_dir / EVENTS_FILE).open("ab", buffering=0)

    def __call__(self, event: Event) -> None:
        try:
            lines = (json.dumps(_finite(line), ensure_ascii=False) for line in self._lines(event))
            unwritten = "".join(f"{line}\n" for line in lines).encode(errors="replace")
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        except OSError as error:
            raise cannot_write(self._run_dir / EVENTS_FILE, error) from None

    def close(self) -> None:
        """Close the file."""
        self._file.close()

    def _lines(self, event: Event) -> Iterator[Line]:
        match event:
            case RunStarted():
                self._round = len(event.history)
                if not self._forget_later_rounds():
                    yield {"event": "run", "round": 0, "format": EVENTS_FORMAT}
            case RoundFinished():
                self._round = event.record.round
                for env, (episode, parts) in enumerate(
                    zip(event.episodes, event.rewards, strict=True)
                ):
                    rewards = [sum(step) for step in zip(*parts.values(), strict=True)]
                    for kind, fields in _episode_events(episode, rewards):
                        yield {"event": kind, "round": self._round, "env": env, **fields}
                sample = timeline_of(event.episodes[0])
                yield {"event": "timeline", "round": self._round, "env": 0, **sample}
                yield {"event": "round", **asdict(event.record), "update": event.stats}
            case Anomaly():
                worst = event.diagnostic.worst if event.diagnostic else ()
                transitions = [asdict(each) | {"action": each.action.to_dict()} for each in worst]
                about = {"kind": event.kind, "message": event.message, "worst": transitions}
                yield {"event": "anomaly", "round": event.round, **about}
            case Notice():
                yield {"event": "warning", "round": self._round + 1, "message": event.message}

    def _forget_later_rounds(self) -> int:
        """Truncate the log to the iterations done before a resume, and return its new size."""
        earlier = (end for end, line in read_events(self._run_dir) if line["round"] <= self._round)
        return self._file.truncate(max(earlier, default=0))


def _episode_events(episode: PairedEpisode, rewards: list[float]) -> Iterator[tuple[str, Line]]:
    for number, (step, reward) in enumerate(zip(episode.trace.steps, rewards, strict=True)):
        decision = step.decision
        why = {"reason": decision.reason, "confidence": decision.confidence, "reward": reward}
        yield "decision", {"step": number, "action": decision.action.to_dict(), **why}
        for change in step.stage_changes:
            stages = {"before": change.before.name, "after": change.after.name}
            yield "stage_change", {"step": number, **asdict(change), **stages}
        if step.rolled_back:
            yield "rollback", {"step": number}
        if episode.trace.stable_at == number + 1:
            yield "stable", {"step": number}


def _finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: _finite(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_finite(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

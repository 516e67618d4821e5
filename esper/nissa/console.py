"""This module prints a training run's config, progress and results on the terminal."""

import json
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from rich import progress
from rich.console import Console
from rich.segment import Segment
from rich.text import Text

from esper.config import flattened
from esper.errors import legible, shell_word
from esper.leyline.events import (
    Anomaly,
    Event,
    Notice,
    Progress,
    RoundFinished,
    RunFinished,
    RunStarted,
    Sink,
    compute_factor,
    final_gain,
    last_rounds,
)
from esper.leyline.measures import Measure, extra_compute, in_flops
from esper.leyline.traces import PairedEpisode

MOST_RUNGS = 8  # hosts whose sizes a round's line lists


class _PlainConsole(Console):
    """This Rich console escapes unprintable text, and never stops a run by failing to print."""

    def render_str(self, text: str, **options: Any) -> Text:
        """Return a string as Rich `Text`, with terminal control characters escaped."""
        return super().render_str(legible(text), **options)

    def render(self, *arguments: Any, **options: Any) -> Iterator[Segment]:
        """Yield Rich's output with the characters that the terminal cannot encode replaced."""
        for segment in super().render(*arguments, **options):
            if not self.encoding.startswith("utf"):
                text = segment.text.replace("×", "x").replace("−", "-")
                encoded = text.encode(self.encoding, "backslashreplace")
                segment = segment._replace(text=encoded.decode(self.encoding))
            yield segment

    def __exit__(self, *exception: Any) -> None:
        try:
            super().__exit__(*exception)  # Rich writes here
        except OSError:  # the terminal has hung up
            self.quiet = True

    def on_broken_pipe(self) -> None:
        """Stop printing when a pipe's reader has gone, where Rich would exit."""
        with suppress(SystemExit):
            super().on_broken_pipe()


def plain_console(quiet: bool = False) -> Console:
    """Return a Rich console that ignores markup and does not cut long lines."""
    return _PlainConsole(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet)


def progress_bar(console: Console) -> progress.Progress:
    """Make a progress bar that shows the time left, and only appears on a terminal."""
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("elapsed,"),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=3600,
        disable=console.quiet or not console.is_terminal,
    )


class Terminal:
    """This class prints the events of one training run, or of both runs of an A/B comparison."""

    def __init__(self, quiet: bool = False) -> None:
        self._console = plain_console(quiet)
        self._bar = progress_bar(self._console)
        self._tasks: dict[str, progress.TaskID] = {}
        self._rounds = 0

    def sink(self, name: str = "") -> Sink:
        """Return a function that prints a run's events, starting each line with `name`."""
        return partial(self._show, f"{name}: " if name else "")

    def say(self, text: str, style: str | None = None) -> None:
        """Print a line."""
        self._console.print(text, style=style)

    def warn(self, message: str) -> None:
        """Print a warning."""
        self.say(f"warning: {message}", "yellow")

    def point_to(self, run_dir: Path) -> None:
        """Print where the results are, and how to open them in TensorBoard."""
        self.say(f"Results are in {run_dir}. To see the curves:")
        self.say(f"  tensorboard --logdir {shell_word(str(run_dir))}")

    def close(self) -> None:
        """Remove the progress bar."""
        if self._bar.live.is_started:
            self._bar.stop()

    def _show(self, label: str, event: Event) -> None:
        match event:
            case RunStarted():
                self._start(label, event)
            case RoundFinished():
                self._round(label, event)
            case Anomaly():
                self.warn(f"{label}round {event.round}: {event.message}.")
            case Notice():
                self.warn(label + event.message)
            case Progress():
                self.say(label + event.message)
            case RunFinished():
                self._finish(label, event)

    def _start(self, label: str, event: RunStarted) -> None:
        sections = {k: v for k, v in event.settings.items() if isinstance(v, dict)}
        top_level = {k: v for k, v in event.settings.items() if k not in sections}
        for name, values in {"run": top_level, **sections}.items():
            if not self._tasks or name == "rewards":  # a second arm differs in nothing else
                self.say(_as_overrides(name, values), "dim")
        done = f", from round {len(event.history) + 1}" if event.history else ""
        self.say(f"data: {event.data}\n{event.placement}\nWriting to {event.run_dir}{done}\n")
        if event.settings["policy"]["warm_start"] and not event.history:
            self.say(f"{label}The warm start comes before round 1, and may take some minutes.")
        self._rounds = event.settings["rounds"]
        self._tasks[label] = self._bar.add_task(
            legible(f"{label}rounds"), total=self._rounds, completed=len(event.history)
        )
        self._bar.start()

    def _round(self, label: str, event: RoundFinished) -> None:
        record, width = event.record, len(str(self._rounds))
        self.say(
            f"{label:{max(map(len, self._tasks))}}round {record.round:{width}}/{self._rounds}  "
            f"gain {record.gain:+6.2f}{extra_compute(compute_factor([record]))}  "
            f"{Measure(record.measure).describe(record.quality)}  params {record.params:7,.0f}  "
            f"{in_flops(record.train_flops or 0)}  {record.seconds:5.1f} s  "
            f"{_sizes(event.episodes)}grew {_what_was_grown(event.episodes)}"
        )
        for env, episode in enumerate(event.episodes):
            if any(step.rolled_back for step in episode.trace.steps):
                self.warn(f"the host of environment {env} diverged, and was rolled back.")
        self._bar.advance(self._tasks[label])

    def _finish(self, label: str, event: RunFinished) -> None:
        self.close()
        last = last_rounds(event.history)
        measure = last[-1].measure
        reached = Measure(measure).describe(fmean(r.quality for r in last if r.measure == measure))
        span = f"the last {len(last)} rounds" if len(last) > 1 else "the last round"
        self.say(
            f"\n{label}Gain over the ungrown host: {final_gain(event.history):+.2f} points in "
            f"{span} ({event.history[0].gain:+.2f} in the first), "
            f"at validation {reached}{extra_compute(compute_factor(last))}.",
            "bold",
        )


def _sizes(episodes: Sequence[PairedEpisode]) -> str:
    """Return each host's rung, as in `rungs 0 3 5→4`, or nothing if no host has a ladder."""
    traces = [episode.trace for episode in episodes]
    if not any(trace.states[0].signals.metrics.ladder for trace in traces):
        return ""
    climbs = (
        f"{t.start}→{t.end}" if t.end < t.start else str(t.start) for t in traces[:MOST_RUNGS]
    )
    return f"rungs {' '.join(climbs)}{' …' * (len(traces) > MOST_RUNGS)}  "


def _what_was_grown(episodes: Sequence[PairedEpisode], most: int = 3) -> str:
    """Return the most often added module types and where, as in `norm@early ×5, norm@late ×3`."""
    seeds = Counter(f"{r.blueprint}@{r.slot}" for e in episodes for r in e.trace.grown)
    phrases = [f"{seed} ×{count}" for seed, count in seeds.most_common(most)]
    if others := sum(count for _, count in seeds.most_common()[most:]):
        phrases.append(f"{others} more")
    return ", ".join(phrases) or "nothing"


def _as_overrides(name: str, values: dict[str, Any]) -> str:
    pairs = (
        f"{key}={json.dumps(value, ensure_ascii=False, separators=(',', ':'))}".replace('"', "")
        for key, value in flattened(values).items()
    )
    return textwrap.fill(
        " ".join(pairs),
        width=100,
        initial_indent=f"{name:11}",
        subsequent_indent=" " * 11,
        break_long_words=False,
        break_on_hyphens=False,
    )

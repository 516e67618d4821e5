"""The terminal: the config, a progress bar, a line a round, and the result."""

import shlex
from statistics import fmean

import yaml
from rich import progress
from rich.console import Console

from esper.leyline.events import (
    Event,
    Notice,
    RoundFinished,
    RunFinished,
    RunStarted,
    final_gain,
    last_rounds,
)
from esper.nissa.summaries import what_was_grown


def plain_console(quiet: bool = False) -> Console:
    """Prints text as it is: a path with brackets is no markup, and a long line is not cut."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet)


def progress_bar(console: Console) -> progress.Progress:
    return progress.Progress(
        progress.TextColumn("{task.description}"),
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
        disable=not console.is_terminal,
    )


class ConsoleSink:
    def __init__(self) -> None:
        self._console = plain_console()
        self._bar = progress_bar(self._console)
        self._rounds = 0

    def __call__(self, event: Event) -> None:
        match event:
            case RunStarted():
                self._start(event)
            case RoundFinished():
                self._round(event)
            case Notice():
                self._console.print(f"warning: {event.message}", style="yellow")
            case RunFinished():
                self._finish(event)

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def _start(self, event: RunStarted) -> None:
        sections = {k: v for k, v in event.settings.items() if isinstance(v, dict)}
        top_level = {k: v for k, v in event.settings.items() if k not in sections}
        for name, values in {"settings": top_level, **sections}.items():
            text = yaml.safe_dump(
                values, default_flow_style=True, sort_keys=False, allow_unicode=True, width=88
            )
            self._console.print(f"{name}: {text.strip()}", style="dim")
        self._console.print(f"{event.placement}\nWriting to {event.run_dir}\n")
        self._rounds = event.settings["rounds"]
        self._bar.add_task("rounds", total=self._rounds)
        self._bar.start()

    def _round(self, event: RoundFinished) -> None:
        record, width = event.record, len(str(self._rounds))
        self._console.print(
            f"round {record.round:{width}}/{self._rounds}  gain {record.gain:+6.2f}  "
            f"accuracy {record.quality:5.1f}%  params {record.params:7,.0f}  "
            f"{record.seconds:5.1f} s  grew {what_was_grown(event.episodes)}"
        )
        self._bar.advance(self._bar.task_ids[0])

    def _finish(self, event: RunFinished) -> None:
        self.close()
        last = last_rounds(event.history)
        span = f"the last {len(last)} rounds" if len(last) > 1 else "the last round"
        self._console.print(
            f"\nGain over the ungrown host: {final_gain(event.history):+.2f} points in {span} "
            f"({event.history[0].gain:+.2f} in the first), "
            f"at {fmean(record.quality for record in last):.1f}% validation accuracy.",
            style="bold",
        )
        self._console.print(f"Results are in {event.run_dir}. To see the curves:")
        self._console.print(f"  tensorboard --logdir {shlex.quote(str(event.run_dir))}")

"""The report as one HTML file that needs nothing else."""

import base64
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from esper.nissa.event_log import read_events
from esper.nissa.figures import new_figure, to_png
from esper.nissa.report.collect import FoundRun, Group
from esper.nissa.report.tables import COLUMNS, ranking, troubled
from esper.nissa.timeline import draw_timeline

MOST_DRAWN = 10  # groups in a chart; the table has them all


def to_html(title: str, groups: Sequence[Group]) -> bytes:
    ranked = [group for group in groups if group.finished]
    started = [run for group in groups for run in group.runs if run.history]
    keys = max((list(group.swept) for group in groups), key=len)
    curves = [(f"Gain by {key}", _curves(_by_value(started, key))) for key in keys[:MOST_DRAWN]]
    if started and not keys:
        curves = [("Gain by seed", _curves(_by_value(started, "seed")))]
    drawn = [group for group in groups if any(run.history for run in group.runs)][:MOST_DRAWN]
    sections = {
        "Learning curves": curves,
        "Gain against parameters": [("Each number is a rank", _scatter(ranked))] if ranked else [],
        "Growth timelines": [each for group in drawn for each in _timeline(group)],
    }
    source = Path(__file__).with_name("page.html").read_text("utf-8")
    page: str = jinja2.Template(source, autoescape=True).render(
        title=title,
        columns=COLUMNS,
        rows=ranking(groups),
        troubled=troubled(groups),
        sections={
            heading: [
                (caption, base64.b64encode(to_png(figure)).decode()) for caption, figure in pictures
            ]
            for heading, pictures in sections.items()
        },
    )
    return page.encode(errors="replace")


def _by_value(runs: Sequence[FoundRun], key: str) -> dict[str, list[FoundRun]]:
    sets: dict[str, list[FoundRun]] = {}
    for run in runs:
        sets.setdefault(f"{key}={run.settings[key]}", []).append(run)
    return sets


def _curves(sets: dict[str, list[FoundRun]]) -> Figure:
    """A thin line for each run, and a thick one for the mean of the rounds that all have run."""
    figure = new_figure(5.6, 3.6)
    axes = figure.subplots()
    for number, (label, runs) in enumerate(list(sets.items())[:MOST_DRAWN]):
        colour = colormaps["tab10"](number)
        gains = [[record.gain for record in run.history] for run in runs]
        for own in gains:
            axes.plot(range(1, len(own) + 1), own, color=colour, alpha=0.25, linewidth=0.8)
        mean = np.mean(list(zip(*gains, strict=False)), axis=1)
        axes.plot(range(1, len(mean) + 1), mean, ".-", color=colour, linewidth=2, label=label[-40:])
    axes.set(xlabel="round", ylabel="validation gain (points)")
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.3)
    for text in axes.legend(fontsize=9).get_texts():
        text.set_parse_math(False)
    return figure


def _scatter(groups: Sequence[Group]) -> Figure:
    figure = new_figure(5.6, 3.6)
    axes = figure.subplots()
    for rank, group in enumerate(groups, start=1):
        point: Any = group.figure("params"), group.figure("gain")
        margin = group.interval.high - group.interval.mean if group.interval else None
        axes.errorbar(point[0], point[1], margin, fmt="o", capsize=3, color="#0072b2")
        axes.annotate(str(rank), point, xytext=(6, 4), textcoords="offset points")
    axes.set(xlabel="parameters", ylabel="validation gain (points)")
    axes.grid(alpha=0.3)
    return figure


def _timeline(group: Group) -> list[tuple[str, Figure]]:
    run, last = max(group.runs, key=lambda run: len(run.history)), None
    with suppress(OSError):
        for _, line in read_events(run.folder):
            last = line if line["event"] == "timeline" else last
    if last is None:
        return []
    title = f"Seed {run.settings['seed']}, round {last['round']}, environment 0"
    return [(group.label, draw_timeline(last, title))]

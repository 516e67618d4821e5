"""This module renders the report as one self-contained HTML file."""

import base64
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from esper.leyline.measures import extra_compute
from esper.nissa.event_log import read_events
from esper.nissa.figures import new_figure, plain_label, to_png
from esper.nissa.report.collect import Group, Ranking
from esper.nissa.report.runs import FoundRun, factor_of
from esper.nissa.report.tables import Findings, limits, troubled
from esper.nissa.timeline import draw_timeline

MOST_DRAWN = 10  # groups in a chart; the table has them all
Curve = tuple[list[int], list[float]]  # the rounds or episodes played, and the gain by then


def to_html(title: str, runs: Sequence[FoundRun], findings: Sequence[Findings]) -> bytes:
    """Render the report's tables and charts as an HTML page."""
    source = Path(__file__).with_name("page.html").read_text("utf-8")
    page: str = jinja2.Template(source, autoescape=True).render(
        title=title,
        limits=limits([each.ranking for each in findings]),
        troubled=troubled(runs),
        parts=[(each.tables, _pictures(each.ranking)) for each in findings],
    )
    return page.encode(errors="replace")


def _pictures(ranking: Ranking) -> dict[str, list[tuple[str, str]]]:
    """Draw the charts for a set of ranked runs, and return captions and base64 PNGs by heading."""
    groups, ranked = ranking.groups, ranking.ranked
    started = [run for group in groups for run in group.runs if run.history]
    keys = list(groups[0].swept)[:MOST_DRAWN] or ["seed"]
    sections = {
        "Learning curves": [(f"Gain by {key}", _curves(_by_value(started, key))) for key in keys],
        "Gain against parameters": [("Each number is a rank", _scatter(ranked))] if ranked else [],
        "Growth timelines": [each for group in groups[:MOST_DRAWN] for each in _timeline(group)],
    }
    return {
        heading: [(caption, base64.b64encode(to_png(figure)).decode()) for caption, figure in drawn]
        for heading, drawn in sections.items()
    }


def _by_value(runs: Sequence[FoundRun], key: str) -> dict[str, list[FoundRun]]:
    sets: dict[str, list[FoundRun]] = {}
    for run in runs:
        value = run.seed if key == "seed" else run.traits.get(key)
        sets.setdefault(f"{key}={value}", []).append(run)
    return sets


def _curves(sets: dict[str, list[FoundRun]]) -> Figure:
    """Plot learning curves: a thin line per run, and a thick one for each experiment's mean.

    Where rounds differ in size, the curves count episodes, so that equal work lines up.
    """
    figure = new_figure(5.6, 3.6)
    axes = figure.subplots()
    by_episodes = len({run.traits["envs"] for runs in sets.values() for run in runs}) > 1
    for number, (label, runs) in enumerate(list(sets.items())[:MOST_DRAWN]):
        colour = colormaps["tab10"](number)
        curves = [_curve(run, run.traits["envs"] if by_episodes else 1) for run in runs]
        for places, gains in curves:
            axes.plot(places, gains, color=colour, alpha=0.25, linewidth=0.8)
        name = plain_label(label[-40:]) + extra_compute(factor_of(runs))
        axes.plot(*_mean_curve(curves), ".-", color=colour, linewidth=2, label=name)
    axes.set(xlabel="episodes" if by_episodes else "round", ylabel="validation gain (points)")
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=9)
    return figure


def _curve(run: FoundRun, round_size: int) -> Curve:
    return [round_size * each.round for each in run.history], [each.gain for each in run.history]


def _mean_curve(curves: Sequence[Curve]) -> Curve:
    """Return the mean of the curves, over the stretch that all of them cover."""
    first, last = max(places[0] for places, _ in curves), min(places[-1] for places, _ in curves)
    shared = sorted({each for places, _ in curves for each in places if first <= each <= last})
    return shared, np.mean([np.interp(shared, *curve) for curve in curves], axis=0).tolist()


def _scatter(groups: Sequence[Group]) -> Figure:
    figure = new_figure(5.6, 3.6)
    axes = figure.subplots()
    for rank, group in enumerate(groups, start=1):
        point: Any = group.figure("params"), group.figure("gain")
        margin = group.interval.high - group.interval.mean if group.interval else None
        axes.errorbar(point[0], point[1], margin, fmt="o", capsize=3, color="#0072b2")
        name = f"{rank}{extra_compute(factor_of(group.finished))}"
        axes.annotate(name, point, xytext=(6, 4), textcoords="offset points")
    axes.set(xlabel="parameters", ylabel="validation gain (points)")
    axes.grid(alpha=0.3)
    return figure


def _timeline(group: Group) -> list[tuple[str, Figure]]:
    """Draw when modules were added in the last logged episode of the group's longest run."""
    run, lines = max(group.runs, key=lambda run: len(run.history)), []
    with suppress(OSError):
        lines = [line for _, line in read_events(run.folder) if line["event"] == "timeline"]
    for line in reversed(lines):
        title = f"Seed {run.seed}, round {line['round']}, environment 0"
        with suppress(KeyError, TypeError, ValueError, AttributeError):  # damaged, yet JSON
            return [(group.label, draw_timeline(line, title))]
    return []

"""This module charts when modules were added, blended in and removed, beside the model's score."""

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from esper.leyline.measures import Measure
from esper.leyline.traces import HostState, PairedEpisode
from esper.nissa.figures import new_figure, plain_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Timeline = dict[str, Any]

STAGE_COLOURS = {
    "GERMINATED": "#f0e442",
    "TRAINING": "#e69f00",
    "BLENDING": "#56b4e9",
    "HOLDING": "#8f9fe8",
    "FOSSILIZED": "#4cc9a0",
    "PRUNED": "#ee8866",
    "EMBARGOED": "#d5d5d5",
}
SIZE_COLOURS = "#cfe8dc", "#a9d8c2"


def timeline_of(episode: PairedEpisode) -> Timeline:
    """Return chart data for one model's training: its added modules' stages and its scores."""
    return timeline_from(episode.trace.states, episode.twin.states, episode.trace.measure)


def timeline_from(
    own: Sequence[HostState], twins: Sequence[HostState], measure: Measure, metric: str = ""
) -> Timeline:
    """Return per-step lists of the validation scores and each added module's stage and weight.

    Entry n is the state after step n, from 0.
    If a user's `metric` is named, it is recorded in place of the quality.
    """

    def quality(states: Sequence[HostState]) -> list[float | None]:
        found = (state.signals.metrics for state in states[1:])
        return [each.val_metric if metric else each.val_quality for each in found]

    states = own[1:]
    slots = {
        slot: {
            "stage": [state.reports[slot].stage.name for state in states],
            "blueprint": [state.reports[slot].blueprint for state in states],
            "alpha": [state.reports[slot].alpha for state in states],
        }
        for slot in (states[0].reports if states else ())
    }
    metrics = (state.signals.metrics for state in states)
    rungs = [each.ladder[each.rung] for each in metrics if each.ladder]
    sizes = {"sizes": [r.description for r in rungs], "costs": [r.cost for r in rungs]}
    return {
        "slots": slots,
        **(sizes if rungs else {}),
        "measure": measure.value,
        "quality": quality(own),
        "twin_quality": quality(twins),
        **({"metric": metric} if metric else {}),
    }


def draw_timeline(timeline: Timeline, title: str) -> "Figure":
    """Plot when each module was added and how far it was blended in, above validation curves."""
    from matplotlib.patches import Patch

    slots = timeline["slots"]
    rows = [*slots, *(["awake"] if "sizes" in timeline else [])]
    inches = max(2.2, 0.5 * len(rows)), 2.2
    figure = new_figure(8, sum(inches))
    top, bottom = figure.subplots(2, sharex=True, height_ratios=inches)
    for row, slot in enumerate(slots.values()):
        _draw_slot(top, row, slot)
    if "sizes" in timeline:
        _draw_sizes(top, len(slots), timeline["sizes"], timeline["costs"])
    top.set(yticks=[row - 0.45 for row in range(len(rows))], ylim=(len(rows) - 0.95, -0.95))
    top.set_yticklabels(map(plain_label, rows))
    top.set_title(plain_label(title), fontsize=11)
    stages = [Patch(color=colour, label=stage.lower()) for stage, colour in STAGE_COLOURS.items()]
    alpha = bottom.plot([], color="black", label="alpha, 0 to 1")
    beside = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "frameon": False, "fontsize": 9}
    top.legend(handles=stages + alpha, labelspacing=0.2, **beside)

    ends = range(1, len(timeline["quality"]) + 1)
    measure = Measure(timeline.get("measure", Measure.ACCURACY))
    metric = timeline.get("metric")
    plotted = float if metric else measure.plotted
    own, twin = (list(map(plotted, timeline[k])) for k in ("quality", "twin_quality"))
    lines = bottom.plot(ends, own, color="#0072b2", label="host")
    if twin:
        lines += bottom.plot(
            range(1, len(twin) + 1), twin, "--", color="grey", label="ungrown twin"
        )
    label = plain_label(f"validation {metric or measure.axis}")
    bottom.set(xlabel="step", ylabel=label, xlim=(0, len(ends)))
    bottom.legend(handles=lines, **beside)
    bottom.locator_params("x", integer=True)
    bottom.grid(alpha=0.3)
    return figure


def _draw_sizes(axes: "Axes", row: int, sizes: list[str], costs: list[float]) -> None:
    """Draw a band for each size that the model had, labelled with its share of the FLOPs."""
    step = 0
    for number, ((size, cost), steps) in enumerate(groupby(zip(sizes, costs, strict=True))):
        length, colour = len(list(steps)), SIZE_COLOURS[number % 2]
        axes.broken_barh([(step, length)], (row - 0.9, 0.9), facecolors=colour)
        label = f"{size}\n{cost:.1%} of the FLOPs" if length > 0.7 * len(sizes) else f"{cost:.0%}"
        axes.text(step + length / 2, row - 0.45, label, ha="center", va="center", fontsize=9)
        step += length


def _draw_slot(axes: "Axes", row: int, slot: dict[str, list[Any]]) -> None:
    steps = range(len(slot["stage"]))
    # A seed that is BLENDING at alpha 0 passed its gate as the step ended, and spent it TRAINING.
    pairs = zip(slot["stage"], slot["alpha"], strict=True)
    stages = ("TRAINING" if (stage, alpha) == ("BLENDING", 0) else stage for stage, alpha in pairs)
    colours = [STAGE_COLOURS.get(stage, "#f7f7f7") for stage in stages]
    axes.broken_barh([(step, 1) for step in steps], (row - 0.9, 0.9), facecolors=colours)
    heights = [row - 0.05 - 0.5 * alpha for alpha in slot["alpha"]]  # upwards, below the names
    axes.stairs(heights, baseline=None, color="black")
    for step, before, blueprint in zip(
        steps, [None, *slot["blueprint"]], slot["blueprint"], strict=False
    ):
        if blueprint and not before:
            near_end = step > 0.85 * len(steps)  # where the name would run into the legend
            x, side = (step + 0.9, "right") if near_end else (step + 0.1, "left")
            axes.text(x, row - 0.86, plain_label(blueprint), ha=side, va="top", fontsize=9)

"""This module shows a policy's evaluation against its baselines, as a table and as a chart."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from esper.evaluation.intervals import Estimate
from esper.leyline.measures import Measure, extra_compute
from esper.nissa.figures import new_figure, to_png


def verdict(versus: Mapping[str, Any]) -> str:
    """Say in words whether the learned policy beat one baseline."""
    diff = Estimate(versus["diff"], *versus["ci"])
    if not diff.is_clear:
        return "no clear difference"
    return "learned is better" if diff.mean > 0 else "learned is worse"


def print_comparison(evaluation: Mapping[str, Any], console: Console) -> None:
    """Print each policy's results, and the learned policy's lead over each baseline."""
    measure = Measure(evaluation["measure"])
    twins_flops = evaluation["policies"]["never"]["train_flops"]
    table = Table(Column("policy", no_wrap=True), box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("gain [95%]", justify="right", overflow="fold")  # the one that may wrap
    for title in (measure.heading, "params", "train GFLOP"):
        table.add_column(title, justify="right", no_wrap=True)
    for name, row in evaluation["policies"].items():
        gain, cost = Estimate(row["gain"], *row["ci"]), row["train_flops"]
        cells = measure.cell(row["quality"]), f"{row['params']:,.0f}", f"{cost / 1e9:,.2f}"
        table.add_row(name, f"{gain}{extra_compute(cost / twins_flops)}", *cells)
    console.print(
        f"Test split, {evaluation['episodes']} fresh hosts, {evaluation['mode']} actions."
    )
    console.print(table, soft_wrap=False)
    for name, versus in evaluation["versus"].items():
        diff = Estimate(versus["diff"], *versus["ci"])
        console.print(f"learned − {name:9} {diff!s:>24}  {verdict(versus)}")
    if "plain" not in evaluation["policies"]:
        console.print("There is no `plain`, since only a built-in host can be resized.")
    behaviour = evaluation["behaviour"]
    seeds, count = next(iter(behaviour["final_seeds"].items()))
    if any(starts := behaviour["starting_rungs"]):
        counts = (f"{rung} ({count})" for rung, count in sorted(Counter(starts).items()))
        console.print(f"\nIt started at these rungs, where 0 is the whole: {', '.join(counts)}.")
    console.print(
        f"\nIt most often ended with {seeds} ({count} of {evaluation['episodes']}).\n"
        f"The heuristic agrees on {behaviour['heuristic_agreement']:.0%} of its steps, and on "
        f"{behaviour['heuristic_agreement_when_acting']:.0%} of those where either acts."
    )


def draw_comparison(evaluation: Mapping[str, Any]) -> bytes:
    """Plot each policy's model score against training compute and parameter count, as a PNG."""
    figure, measure = new_figure(10, 4), Measure(evaluation["measure"])
    by_compute, by_size = figure.subplots(1, 2)
    for (name, row), marker in zip(evaluation["policies"].items(), "osv^DPX*<>h", strict=False):
        flops, qualities = zip(*row["curve"], strict=True)
        heights = [*map(measure.plotted, qualities)]
        style = {"marker": marker, "markevery": [-1], "linewidth": 2 if name == "learned" else 1}
        by_compute.plot([each / 1e9 for each in flops], heights, **style)
        height = measure.plotted(row["quality"])
        margin = abs(measure.plotted(row["ci"][1] - row["gain"]))  # the interval of its gain
        by_size.errorbar(row["params"], height, margin, fmt=marker, capsize=3, label=name)
    by_compute.set(xlabel="training GFLOP", ylabel=f"validation {measure.axis}")
    by_size.set(xlabel="parameters", ylabel=f"test {measure.axis}")
    for axes in (by_compute, by_size):
        axes.grid(alpha=0.3)
    figure.suptitle(f"Means over {evaluation['episodes']} hosts, with paired 95% intervals")
    figure.legend(loc="outside right center", frameon=False)
    return to_png(figure)

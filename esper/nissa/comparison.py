"""An evaluation, as a table and as a picture."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from esper.leyline.measures import Measure
from esper.nissa.figures import new_figure, to_png
from esper.nissa.intervals import Estimate


def verdict(versus: Mapping[str, Any]) -> str:
    diff = Estimate(versus["diff"], *versus["ci"])
    if not diff.is_clear:
        return "no clear difference"
    return "learned is better" if diff.mean > 0 else "learned is worse"


def print_comparison(evaluation: Mapping[str, Any], console: Console) -> None:
    measure = Measure(evaluation["measure"])
    table = Table("policy", box=box.SIMPLE_HEAD, pad_edge=False)
    for title in ("gain [95%]", measure.heading, "params", "train GFLOP"):
        table.add_column(title, justify="right", no_wrap=True)
    for name, row in evaluation["policies"].items():
        gain, cost = Estimate(row["gain"], *row["ci"]), row["train_flops"] / 1e9
        table.add_row(
            name, str(gain), measure.cell(row["quality"]), f"{row['params']:,.0f}", f"{cost:,.2f}"
        )
    console.print(
        f"Test split, {evaluation['episodes']} fresh hosts, {evaluation['mode']} actions."
    )
    console.print(table, soft_wrap=False)
    for name, versus in evaluation["versus"].items():
        diff = Estimate(versus["diff"], *versus["ci"])
        console.print(f"learned − {name:9} {diff!s:>24}  {verdict(versus)}")
    behaviour = evaluation["behaviour"]
    seeds, count = next(iter(behaviour["final_seeds"].items()))
    console.print(
        f"\nIt most often ended with {seeds} ({count} of {evaluation['episodes']}).\n"
        f"The heuristic agrees on {behaviour['heuristic_agreement']:.0%} of its steps, and on "
        f"{behaviour['heuristic_agreement_when_acting']:.0%} of those where either acts."
    )


def draw_comparison(evaluation: Mapping[str, Any]) -> bytes:
    """Quality against parameters, as a PNG. The bars are the intervals of the gains."""
    figure, measure = new_figure(6.4, 4), Measure(evaluation["measure"])
    axes = figure.subplots()
    for (name, row), marker in zip(evaluation["policies"].items(), "osv^DP", strict=False):
        height, margin = (
            measure.plotted(row["quality"]),
            abs(measure.plotted(row["ci"][1] - row["gain"])),
        )
        axes.errorbar(row["params"], height, margin, fmt=marker, capsize=3, label=name)
    axes.set(xlabel="parameters", ylabel=f"test {measure.axis}")
    axes.set_title(f"Means over {evaluation['episodes']} hosts, with paired 95% intervals")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    return to_png(figure)

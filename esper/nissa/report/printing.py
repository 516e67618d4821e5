"""This module prints tables that compare runs on the terminal."""

from collections.abc import Mapping

from rich import box
from rich import table as rich
from rich.console import Console

from esper.evaluation.intervals import Estimate, paired_difference
from esper.evaluation.records import Evaluation, factor_in
from esper.leyline.measures import Measure, extra_compute, in_flops
from esper.nissa.report.tables import Table

_MAY_FOLD = ("settings", "run", "this", "less this", "verdict")
_FROM_THE_POLICY = ("learned", "scratch", "replay")
_COLUMNS = ("params", "train_flops", "less the best run", "verdict")


def print_table(table: Table, console: Console) -> None:
    """Print a table with its title and notes."""
    if not console.is_terminal:
        console.width = 200  # do not wrap the settings when printing to a pipe
    console.print(table.title, style="bold")
    columns = (rich.Column(c, overflow="fold", no_wrap=c not in _MAY_FOLD) for c in table.columns)
    shown = rich.Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in table.rows:
        shown.add_row(*row)
    if table.rows:
        console.print(shown, soft_wrap=False)
    for note in table.notes:
        console.print(note)
    if table.notes:
        console.print()


def print_runs(evaluations: Mapping[str, Evaluation], console: Console) -> None:
    """Print a table of several trained policies' test results, best first, then the baselines'."""
    first, *others = evaluations.values()
    runs = [(name, each, "learned") for name, each in evaluations.items()]
    runs.sort(key=lambda run: -run[1]["policies"]["learned"]["gain"])
    baselines = {
        name: row for name, row in first["policies"].items() if name not in _FROM_THE_POLICY
    }
    shared = [n for n, row in baselines.items() if all(row == o["policies"].get(n) for o in others)]
    measure, best = Measure(first["measure"]), runs[0][1]["policies"]["learned"]
    title = f"{first['task']['dataset']}, test split, the same {first['episodes']} fresh hosts"
    columns = "run", "gain [95%]", measure.heading, *_COLUMNS
    table = Table(f"{title}, {first['mode']} actions", columns, [])
    for name, evaluation, policy in (*runs, *((name, first, name) for name in shared)):
        row = evaluation["policies"][policy]
        gain = f"{Estimate(row['gain'], *row['ci'])}{extra_compute(factor_in(evaluation, policy))}"
        sizes = f"{row['params']:,.0f}", in_flops(row["train_flops"])
        versus = ("", "") if row is best else _versus(row["gains"], best["gains"])
        table.rows.append([name, gain, measure.cell(row["quality"]), *sizes, *versus])
    if own := [name for name in first["policies"] if name not in ("learned", *shared)]:
        table.notes.append(f"Each run's eval.json has its own {', '.join(own)}.")
    print_table(table, console)


def _versus(gains: list[float], best: list[float]) -> tuple[str, str]:
    diff = paired_difference(gains, best)
    side = "better" if diff.mean > 0 else "worse"
    return str(diff), side if diff.is_clear else "no clear difference"

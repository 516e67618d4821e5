"""This module builds the report's tables as text, for both the terminal and the HTML page."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean

from esper.errors import a_few
from esper.evaluation.intervals import Estimate, estimate
from esper.evaluation.records import factor_in
from esper.leyline.measures import Measure, extra_compute, in_flops
from esper.nissa.report.collect import (
    Group,
    Ranking,
    Tested,
    evaluations_of,
    keys_not_compared,
    validation_gain,
)
from esper.nissa.report.differences import FEWEST_SEEDS, Difference, differences
from esper.nissa.report.runs import FoundRun, factor_of, spelled

MOST_UNDECIDED = 12  # rows with too few seeds; a search has hundreds


@dataclass
class Table:
    """This class is a text table of the report, ready to print or to render as HTML."""

    title: str
    columns: Sequence[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)


@dataclass
class Findings:
    """This class gathers the report's tables and comparisons for one set of comparable runs."""

    ranking: Ranking
    tables: list[Table]
    differences: dict[str, list[Difference]]  # by where the gain was measured


def findings_of(ranking: Ranking) -> Findings:
    """Return the validation and test result tables for a set of comparable runs."""
    found = {"validation": differences(ranking.groups, validation_gain)}
    tables = [_ranks(ranking), _differences("validation", found["validation"], factor_of)]
    for title, tested in evaluations_of(ranking).items():
        found[title] = differences(ranking.groups, partial(_test_gain, tested))
        tables.append(_tests(title, ranking, tested))
        tables.append(_differences(title, found[title], partial(_test_factor, tested)))
    return Findings(ranking, [table for table in tables if table.rows or table.notes], found)


def limits(rankings: Sequence[Ranking]) -> list[str]:
    """Return a note naming the settings that make the report's rankings incomparable, if any do."""
    keys = ", ".join(keys_not_compared(rankings))
    return [f"Not compared, since they change the task or the measure: {keys}."] if keys else []


def troubled(runs: Sequence[FoundRun]) -> list[FoundRun]:
    """Return the runs that have failed or have not finished."""
    return [run for run in runs if not run.state.is_finished]


def _test_gain(tested: Tested, run: FoundRun) -> float | None:
    return tested[run.folder]["policies"]["learned"]["gain"] if run.folder in tested else None


def _test_factor(tested: Tested, runs: Sequence[FoundRun]) -> float:
    return fmean(factor_in(tested[run.folder], "learned") for run in runs)


def _ranks(ranking: Ranking) -> Table:
    columns = ("rank", "settings", "gain [95%]", "validation", "params", "train_flops", "runs")
    table = Table(f"Ranking by gain, on {ranking.title}", columns, [])
    for rank, group in enumerate(ranking.groups, start=1):
        statuses = Counter(run.state.status for run in group.runs)
        runs = ", ".join(f"{count} {status}" for status, count in statuses.items())
        if not group.finished:
            table.rows.append(["", group.label, "", "", "", "", runs])
            continue
        gain = str(group.interval or f"{group.figure('gain'):+.2f}")
        gain += extra_compute(factor_of(group.finished))
        quality = ranking.measure.describe(group.figure("quality") or 0)
        params, flops = f"{group.figure('params'):,.0f}", group.figure("train_flops")
        cost = in_flops(flops) if flops else ""
        table.rows.append([str(rank), group.label, gain, quality, params, cost, runs])
    counted = [run for group in ranking.ranked for run in group.finished]
    if any(run.figure("train_flops") is None for run in counted):
        table.notes.append("A run with no train_flops had more compute than its twin, if it grew.")
    if "race" in ranking.groups[0].swept:
        table.notes.append(
            "Some of these runs did not have the race that ppo.race_episodes asks for. "
            "A difference that names race= is not that of the other setting alone."
        )
    if "sizing" in ranking.groups[0].swept:
        table.notes.append(
            "The runs with sizing=off chose no size, though start_small was set. "
            "A difference that names sizing= is not that of the other setting alone."
        )
    if racing := [run.name for run in counted if run.is_scored_in_race]:
        table.notes.append(
            f"The figures of {a_few(racing)} include rounds of the race, which play fixed plans "
            "and not the policy."
        )
    commits = {each for run in counted for each in run.commits}
    if len(commits) > 1:
        table.notes.append(f"These runs were made by {len(commits)} different commits of Esper.")
    return table


def _differences(
    where: str, found: Sequence[Difference], factor: Callable[[Sequence[FoundRun]], float | None]
) -> Table:
    columns = ("this", "less this", "gain [95%]", "seeds", "verdict")
    table = Table(f"Differences, paired by seed, on {where}", columns, [])
    undecided = sum(not each.can_tell for each in found)
    for each in found:
        if each.can_tell or undecided <= MOST_UNDECIDED:
            gain = str(each.interval or ("" if each.mean is None else f"{each.mean:+.2f}"))
            named = zip((each.first, each.second), each.runs, strict=True)
            sides = (spelled(values) + extra_compute(factor(runs)) for values, runs in named)
            table.rows.append([*sides, gain, str(len(each.by_seed)), each.verdict])
    if undecided > MOST_UNDECIDED:
        table.notes.append(f"For {undecided}, in differences.csv, there are too few seeds to tell.")
    if undecided:
        table.notes.append(f"A verdict needs {FEWEST_SEEDS} seeds that both sides have finished.")
    return table


def _tests(title: str, ranking: Ranking, tested: Tested) -> Table:
    columns = (
        "settings",
        "gain [95%]",
        "test",
        "train_flops",
        "best baseline",
        "lead [95%]",
        "over",
    )
    groups = (g for g in ranking.ranked if any(run.folder in tested for run in g.finished))
    return Table(f"Results on {title}", columns, [_test_row(group, tested) for group in groups])


def _test_row(group: Group, tested: Tested) -> list[str]:
    runs = [*{run.seed: run for run in group.finished if run.folder in tested}.values()]
    own = [tested[run.folder] for run in runs]
    baselines = [name for name in own[0]["versus"] if all(name in each["versus"] for each in own)]
    leads = {name: [each["versus"][name]["diff"] for each in own] for name in baselines}
    best = min(leads, key=lambda name: fmean(leads[name]))
    learned = [each["policies"]["learned"] for each in own]
    if len(own) > 1:
        gain, lead = estimate([each["gain"] for each in learned]), estimate(leads[best])
        samples = f"{len(own)} seeds"
    else:
        gain = Estimate(learned[0]["gain"], *learned[0]["ci"])
        lead = Estimate(leads[best][0], *own[0]["versus"][best]["ci"])
        samples = "one seed's hosts"
    quality = Measure(own[0]["measure"]).describe(fmean(each["quality"] for each in learned))
    flops = in_flops(fmean(each["train_flops"] for each in learned))
    more = extra_compute(_test_factor(tested, runs))
    return [group.label, f"{gain}{more}", quality, flops, best, str(lead), samples]

"""Compares the default optimizer, its trial charged, with five fixed learning rates.

    python -m experiments.defaults.learning_rates [starts]

It scores the models that are kept for choices, or with `starts` the pretrained, resumed, wide and
unscaled ones. Muon's FLOPs are charged too: a run that uses it gets fewer batches.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

from esper.kasmina.analysis.flops import count_flops
from esper.kasmina.calls import evaluating
from esper.seeding import seeded
from esper.tasks.default_optimizer import DefaultOptimizer, muon_matrices
from esper.tasks.muon import muon_flops
from esper.tolaria.rate_trial import choose_optimizer
from experiments.defaults.plain_loop import endless, train
from experiments.defaults.starts import STARTS, Start, fresh
from experiments.kept import kept
from experiments.tables import print_table
from experiments.zoo.entries import CHOOSING
from experiments.zoo.growing import STEPS

RESULTS = Path(__file__).parents[1] / "results" / "learning_rates"
RATES = (0.001, 0.003, 0.01, 0.03, 0.1)
FIXED = [(rule, lr) for rule in ("AdamW", "Muon") for lr in RATES]
RNG_SEEDS = 3  # for the default, and for the fixed rates that did best with the first
FINALISTS = 2
MARGIN = 0.5  # points of accuracy

Fixed = tuple[str, float]


def scored(build: Callable[[int], Start], budget: int, fixed: Fixed | None, rng_seed: int) -> dict:
    """Train one model at a fixed rate, or else with the default, and score it."""
    with seeded(rng_seed):
        start = build(rng_seed)
    model, trial = start.model, 0.0
    loss_of, stream = partial(start.loss, model), partial(endless, start.train, start.batch_size)
    began = time.process_time()
    if fixed:
        rule, lr = fixed
        choice = DefaultOptimizer(lr, muon=tuple(muon_matrices(model)) if rule == "Muon" else ())
    else:
        choice, trial = choose_optimizer(model, loss_of, stream(rng_seed + 99), budget, model.train)
    length = round((budget - trial) / (1 + _muon_share(start, choice)))
    with seeded(rng_seed):
        train(model, choice, loss_of, stream(rng_seed), length)
    seconds = time.process_time() - began
    score = start.score(model, start.scored)
    return {"score": score, "choice": str(choice), "trial": trial, "seconds": seconds}


def _muon_share(start: Start, choice: DefaultOptimizer) -> float:
    """Return Muon's FLOPs as a share of those of a training batch."""
    if not choice.muon:
        return 0.0
    with evaluating(start.model):
        batch = count_flops(start.model, start.train.inputs[:2], 2).training * start.batch_size
    return sum(muon_flops(start.model.get_parameter(name).shape) for name in choice.muon) / batch


def runs(
    name: str, build: Callable[[int], Start], budget: int, fixed: Fixed | None, count: int
) -> list[dict]:
    """Return the results of `count` random seeds, and run those that are not yet kept."""
    file, key = ("fixed.json", f"{name} {fixed[0]} {fixed[1]}") if fixed else ("default.json", name)
    jobs = {f"{key} {n}": partial(scored, build, budget, fixed, n) for n in range(count)}
    return list(kept(RESULTS / file, jobs).values())


def mean(results: list[dict], field: str = "score") -> float:
    """Average one field of some runs' results."""
    return fmean(each[field] for each in results)


def print_choosing() -> None:
    """Print every fixed rate's score, and then the default's beside the best of them."""
    grid, rows, gaps = [], [], []
    for name, entry in CHOOSING.items():
        budget = entry.batches_per_step * STEPS
        run = partial(runs, name, partial(fresh, entry), budget)
        first = {fixed: mean(run(fixed, 1)) for fixed in FIXED}
        grid.append([name, *(f"{score:.1f}" for score in first.values())])
        finalists = sorted(first, key=first.get, reverse=True)[:FINALISTS]
        best = max(finalists, key=lambda fixed: mean(run(fixed, RNG_SEEDS)))
        default, rival = run(None, RNG_SEEDS), run(best, RNG_SEEDS)
        gaps.append(mean(default) - mean(rival))
        plain_seconds = fmean(mean(run(("AdamW", lr), 1), "seconds") for lr in RATES)
        rows.append(
            [
                *(name, f"{best[0]} at {best[1]}", f"{mean(rival):.1f}"),
                *(default[0]["choice"], f"{mean(default):.1f}", f"{gaps[-1]:+.1f}"),
                f"{mean(default, 'trial') / budget:.1%}",
                f"{mean(default, 'seconds') / plain_seconds:.2f}",
            ]
        )
    print_table(["accuracy, one run", *(f"{rule} {lr}" for rule, lr in FIXED)], grid)
    columns = [f"mean of {RNG_SEEDS}", "best fixed", "accuracy", "default", "accuracy", "gap"]
    print_table([*columns, "trial", "time ÷ AdamW's"], rows)
    close = sum(gap >= -MARGIN for gap in gaps)
    print(f"The default is within {MARGIN} points of the best on {close} of {len(gaps)} models.")


def print_starts() -> None:
    """Print one run of the default on each hard start, beside AdamW at fixed rates."""
    rows = []
    for name, (build, budget, rates) in STARTS.items():
        run = partial(runs, name, build, budget, count=1)
        (default,) = run(None)
        fixed = ", ".join(f"{lr}: {mean(run(('AdamW', lr))):.4g}" for lr in rates)
        trial = f"{default['trial']:.1f} of {budget}"
        rows.append([name, default["choice"], trial, f"{default['score']:.4g}", fixed])
    print_table(["model", "default", "trial, in batches", "score", "AdamW at fixed rates"], rows)


if __name__ == "__main__":
    print_starts() if sys.argv[1:] == ["starts"] else print_choosing()

"""This module displays one model's training and added modules, as text, curves and HTML."""

import warnings
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from html import escape
from pathlib import Path

from rich.console import Console

from esper.errors import EsperError
from esper.leyline.actions import LifecycleOp
from esper.leyline.measures import Measure, extra_compute, in_flops
from esper.leyline.reports import Metrics
from esper.leyline.slots import Sites
from esper.leyline.traces import HostState, StepRecord
from esper.nissa.console import progress_bar
from esper.nissa.figures import to_png
from esper.nissa.timeline import Timeline, draw_timeline


def say_slots(sites: Sites, console: Console) -> None:
    """Print the model's slots: the layers after which a new module can be added."""
    submodules = {slot: site.submodule for slot, site in sites.items()}
    places = (name if slot == name else f"{slot} = {name}" for slot, name in submodules.items())
    console.print(f"Slots: {', '.join(places)}")


def say_outcome(
    scores: tuple[Metrics, Metrics, Metrics | None],
    states: Sequence[HostState],
    best_step: int | None,
    described: Callable[[Metrics], str],
    console: Console,
) -> None:
    """Print a model's scores before and after training, and which modules were added to it."""
    before, after, test = scores
    kept, last = states[0 if best_step is None else best_step + 1], states[-1].signals.metrics
    console.print(f"\nBefore: validation {described(before)}, {last.host_params:,} parameters")
    params = kept.signals.metrics.params
    console.print(f"After:  validation {described(after)}, {params:,} parameters")
    if test:
        console.print(f"        test {described(test)}")
    if best_step is None:
        console.print("No step improved on the model as it was given, so it keeps those weights.")
    elif kept is not states[-1]:
        console.print(f"The weights are those of step {best_step + 1}, which validated best.")
    grown = (seed for seed in kept.reports.values() if seed.alpha > 0)
    seeds = ", ".join(f"{seed.blueprint}@{seed.slot}" for seed in grown)
    if rung := kept.signals.metrics.rung:
        size = last.ladder[rung].description
        console.print(f"It ends with {size}. result.compact() and exports have only that.")
    else:
        woke = "Woke the whole model, and grew" if last.ladder else "Grew"
        console.print(f"{woke} {seeds or 'nothing'}.")
    console.print(compute_spent(last.train_flops, last.twin_flops))


def compute_spent(train_flops: float, twin_flops: float) -> str:
    """Return a text giving training's FLOPs, compared with training without added modules."""
    extra = extra_compute(train_flops / twin_flops if twin_flops else None)
    return f"Trained for {in_flops(train_flops)}{extra and f',{extra} of no growth'}."


@contextmanager
def watching_growth(
    steps: int,
    earlier: Sequence[StepRecord],
    measure: Measure,
    metric: str,
    console: Console,
    log_dir: Path | None,
) -> Iterator[Callable[[StepRecord], None]]:
    """Yield a function that prints each training step's results, and logs them to any `log_dir`.

    `earlier` are the steps before a checkpoint. `metric` is the name of the user's own, if any.
    """
    with ExitStack() as stack:
        log = stack.enter_context(_tensorboard(log_dir, measure, earlier)) if log_dir else None

        def show(record: StepRecord) -> None:
            score = Metrics(record.val_loss, record.val_quality, record.val_metric)
            console.print(
                f"step {record.step + 1:{len(str(steps))}}/{steps}  "
                f"{described(measure, metric, score)}  params {record.params:,}  "
                f"{in_flops(record.train_flops or 0)}  {what_happened(record)}".rstrip()
            )
            if record.action["op"] in (LifecycleOp.GERMINATE, LifecycleOp.PRUNE):
                console.print(f"    {record.reason}")
            if log:
                log(record)

        yield show


@contextmanager
def watching_progress(console: Console, share: float) -> Iterator[Callable[[float], None]]:
    """Show a progress bar, and yield a function that sets it to a fraction from 0 to 1."""
    with progress_bar(console) as bar:
        task = bar.add_task("percent", total=100, completed=int(100 * share))
        yield lambda now: None if bar.disable else bar.update(task, completed=100 * now)


def described(measure: Measure, metric: str, score: Metrics) -> str:
    """Format a validation score, with the user's own metric if `metric` names one."""
    if score.metric is None:
        return measure.describe(score.quality)
    digits = ",.0f" if 1e3 <= abs(score.metric) < 1e9 else ".4g"
    return f"{measure.describe(score.quality)}, {metric} {score.metric:{digits}}"


def what_happened(record: StepRecord) -> str:
    """Return a text on a step's policy action and any weight rollback, or "" if it had neither."""
    return named_action(record.action) + "  (diverged, and was rolled back)" * record.rolled_back


def named_action(action: Mapping[str, object]) -> str:
    """Return an action's op, blueprint and slot as a text, or "" if the action is to wait."""
    parts = (str(action.get(head, "")) for head in ("op", "blueprint", "slot"))
    return " ".join(part for part in parts if part not in ("", "WAIT"))


@contextmanager
def _tensorboard(
    log_dir: Path, measure: Measure, earlier: Sequence[StepRecord]
) -> Iterator[Callable[[StepRecord], None]]:
    from esper.nissa.event_file import EventFile  # TensorBoard is slow to import

    used_slots = {slot for record in earlier for slot in record.seeds}

    def log(record: StepRecord) -> None:
        used_slots.update(record.seeds)
        readings = {"loss": record.val_loss} | measure.readings(record.val_quality)
        readings |= {} if record.val_metric is None else {"metric": record.val_metric}
        scalars = {f"validation/{name}": value for name, value in readings.items()}
        scalars |= {"train/loss": record.train_loss, "growth/params": record.params}
        scalars["growth/rung"] = record.rung
        scalars["train/train_flops"] = record.train_flops or 0.0
        for slot in used_slots:
            scalars[f"growth/alpha/{slot}"] = float(record.seeds.get(slot, {}).get("alpha", 0))
        try:
            file.add_scalars(record.step + 1, scalars)
            if happened := what_happened(record):
                file.add_text(record.step + 1, "decisions", f"{happened}: {record.reason}")
        except EsperError as error:
            warnings.warn(f"A curve is lost, and the training goes on. {error}", stacklevel=1)

    with closing(EventFile(log_dir)) as file:
        file.start_at(len(earlier) + 1)
        yield log


def growth_html(
    history: Sequence[StepRecord], best_step: int | None, timeline: Timeline, verdict: str
) -> str:
    """Return notebook HTML with a model's scores, chart and the policy's module-adding actions."""
    if not history:
        return "<p>No step is over yet.</p>"
    last, best = history[-1], history[best_step or 0]
    seeds = ", ".join(f"{s['blueprint']}@{slot}" for slot, s in best.seeds.items() if s["alpha"])
    outcome = f"Grew {seeds or 'nothing'}, and has {best.params:,} parameters."
    if best.rung:
        outcome = f"Ends with {timeline['sizes'][best_step or 0]}, and {best.params:,} parameters."
    lines = (
        f"{outcome} {compute_spent(last.train_flops or 0, last.twin_flops or 0)}",
        *verdict.splitlines(),
    )
    picture = b64encode(to_png(draw_timeline(timeline, ""))).decode()
    decisions = "".join(
        f"<li>{escape(f'step {record.step + 1}: {happened}: {record.reason}')}</li>"
        for record in history
        if (happened := what_happened(record))
    )
    return (
        "".join(f"<p>{escape(line)}</p>" for line in lines if line)
        + f'<img alt="Seeds and validation scores by step" src="data:image/png;base64,{picture}">'
        + (decisions and f"<details><summary>Decisions</summary><ul>{decisions}</ul></details>")
    )

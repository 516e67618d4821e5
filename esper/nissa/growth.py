"""One model's growth on the terminal and, if asked for, in TensorBoard."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from rich.console import Console

from esper.files import cannot_write
from esper.leyline.actions import LifecycleOp
from esper.leyline.flops import extra_compute, in_flops
from esper.leyline.growth import StepRecord
from esper.leyline.measures import Measure
from esper.leyline.reports import Metrics
from esper.leyline.slots import Sites
from esper.leyline.traces import EpisodeTrace
from esper.nissa.console import progress_bar
from esper.nissa.markup import plain_markdown


def say_slots(sites: Sites, console: Console) -> None:
    submodules = {slot: site.submodule for slot, site in sites.items()}
    places = (name if slot == name else f"{slot} = {name}" for slot, name in submodules.items())
    console.print(f"Slots: {', '.join(places)}")


def say_outcome(before: Metrics, trace: EpisodeTrace, metric: str, console: Console) -> None:
    describe, after = partial(_described, trace.measure, metric), trace.validation
    host_params = trace.states[0].signals.metrics.host_params
    console.print(f"\nBefore: validation {describe(before)}, {host_params:,} parameters")
    console.print(f"After:  validation {describe(after)}, {trace.params:,} parameters")
    if trace.test:
        console.print(f"        test {describe(trace.test)}")
    seeds = ", ".join(f"{seed.blueprint}@{seed.slot}" for seed in trace.grown)
    console.print(f"Grew {seeds or 'nothing'}.")
    console.print(compute_spent(trace.train_flops, trace.states[-1].signals.metrics.twin_flops))
    if after.quality < before.quality:
        console.print("warning: the model got worse. Try a lower learning rate.", style="yellow")


def compute_spent(train_flops: float, twin_flops: float) -> str:
    extra = extra_compute(train_flops / twin_flops if twin_flops else None)
    return f"Trained for {in_flops(train_flops)}{extra and f',{extra} of no growth'}."


@contextmanager
def watching_growth(
    steps: int, measure: Measure, metric: str, console: Console, log_dir: Path | None
) -> Iterator[Callable[[StepRecord], None]]:
    """`metric` is the name of the user's own, if there is one."""
    with ExitStack() as stack:
        log = stack.enter_context(_tensorboard(log_dir, measure)) if log_dir else None
        bar = stack.enter_context(progress_bar(console))
        task = bar.add_task("steps", total=steps)

        def show(record: StepRecord) -> None:
            score = Metrics(record.val_loss, record.val_quality, record.val_metric)
            console.print(
                f"step {record.step + 1:{len(str(steps))}}/{steps}  "
                f"{_described(measure, metric, score)}  params {record.params:,}  "
                f"{in_flops(record.train_flops or 0)}  {what_happened(record)}".rstrip()
            )
            if record.action["op"] == LifecycleOp.GERMINATE:
                console.print(f"    {record.reason}")
            bar.advance(task)
            if log:
                log(record)

        yield show


@contextmanager
def watching_comparison(pairs: int, steps: int, console: Console) -> Iterator[Callable[[], None]]:
    more = f", and {pairs - 1} more {'pair' if pairs == 2 else 'pairs'} of runs" * (pairs > 1)
    console.print(f"\nTraining the ungrown twin for the same compute{more}.")
    with progress_bar(console) as bar:
        yield partial(bar.advance, bar.add_task("steps", total=(2 * pairs - 1) * steps))


def _described(measure: Measure, metric: str, score: Metrics) -> str:
    if score.metric is None:
        return measure.describe(score.quality)
    digits = ",.0f" if 1e3 <= abs(score.metric) < 1e9 else ".4g"
    return f"{measure.describe(score.quality)}, {metric} {score.metric:{digits}}"


def what_happened(record: StepRecord) -> str:
    parts = (str(record.action.get(head, "")) for head in ("op", "blueprint", "slot"))
    action = " ".join(part for part in parts if part not in ("", "WAIT"))
    return action + "  (diverged, and was rolled back)" * record.rolled_back


@contextmanager
def _tensorboard(log_dir: Path, measure: Measure) -> Iterator[Callable[[StepRecord], None]]:
    from torch.utils.tensorboard import SummaryWriter  # slow to import

    try:
        writer = SummaryWriter(str(log_dir))
    except OSError as error:
        raise cannot_write(log_dir, error) from None
    sown: set[str] = set()

    def log(record: StepRecord) -> None:
        sown.update(record.seeds)
        readings = {"loss": record.val_loss} | measure.readings(record.val_quality)
        readings |= {} if record.val_metric is None else {"metric": record.val_metric}
        scalars = {f"validation/{name}": value for name, value in readings.items()}
        scalars |= {"train/loss": record.train_loss, "growth/params": record.params}
        scalars["train/train_flops"] = record.train_flops or 0.0
        for slot in sown:
            scalars[f"growth/alpha/{slot}"] = float(record.seeds.get(slot, {}).get("alpha", 0))
        for tag, value in scalars.items():
            writer.add_scalar(tag, value, record.step + 1)
        if happened := what_happened(record):
            decision = plain_markdown(f"{happened}: {record.reason}")
            writer.add_text("decisions", decision, record.step + 1)

    with writer:
        yield log

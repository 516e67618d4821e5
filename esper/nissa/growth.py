"""One model's growth on the terminal and, if asked for, in TensorBoard."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rich.console import Console

from esper.files import cannot_write
from esper.leyline.growth import StepRecord
from esper.leyline.measures import Measure
from esper.nissa.console import progress_bar


def say_slots(submodules: Mapping[str, str], console: Console) -> None:
    places = (name if slot == name else f"{slot} = {name}" for slot, name in submodules.items())
    console.print(f"Slots: {', '.join(places)}")


@contextmanager
def watching_growth(
    steps: int, measure: Measure, console: Console, log_dir: Path | None
) -> Iterator[Callable[[StepRecord], None]]:
    with ExitStack() as stack:
        log = stack.enter_context(_tensorboard(log_dir, measure)) if log_dir else None
        bar = stack.enter_context(progress_bar(console))
        task = bar.add_task("steps", total=steps)

        def show(record: StepRecord) -> None:
            console.print(
                f"step {record.step + 1:{len(str(steps))}}/{steps}  "
                f"{measure.describe(record.val_quality)}  params {record.params:,}  "
                f"{_what_happened(record)}".rstrip()
            )
            bar.advance(task)
            if log:
                log(record)

        yield show


def _what_happened(record: StepRecord) -> str:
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
        scalars = {f"validation/{name}": value for name, value in readings.items()}
        scalars |= {"train/loss": record.train_loss, "growth/params": record.params}
        for slot in sown:
            scalars[f"growth/alpha/{slot}"] = float(record.seeds.get(slot, {}).get("alpha", 0))
        for tag, value in scalars.items():
            writer.add_scalar(tag, value, record.step + 1)
        if happened := _what_happened(record):
            writer.add_text("decisions", f"    {happened}: {record.reason}", record.step + 1)

    with writer:
        yield log

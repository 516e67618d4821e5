"""This module has the benchmark's cases for users' models: `grow`, `attach` and their results."""

import io
import tempfile
import time
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from statistics import median

import torch
from torch import nn

import esper
from esper.kasmina.saving.tracing import quietly
from experiments.benchmarks import careful_loop, sides
from experiments.benchmarks.careful_loop import Workload
from experiments.benchmarks.timing import (
    Options,
    Row,
    cost,
    duration,
    in_fresh_process,
    in_turn,
    seconds_of,
    speed,
    spread,
)
from experiments.benchmarks.workloads import SMALL_AND_LARGE, chosen_workloads, workload

CNNS = "plain_cnn", "resnet20", "mobilenet"
NEVER = '`grow(policy="never")`'


def cnns(options: Options) -> Iterator[Row]:
    """Compare `grow`, when it grows nothing, with the careful loop on narrow CNNs."""
    return _on_cnns(options, "the careful loop", least=2.5, compiled=False)


def compiled_cnns(options: Options) -> Iterator[Row]:
    """Compare it with that loop under `torch.compile`, whose compilation is off the clock."""
    return _on_cnns(options, "`torch.compile`", least=1, compiled=True)


def other_models(options: Options) -> Iterator[Row]:
    """Compare it with the careful loop on models that are wide, or are not CNNs."""
    for name, work in chosen_workloads(options, ["resnet18", "mlp", "vit", "distilgpt2"]):
        pairs = _never_growing(work, options.repeats, compiled=False)
        yield cost(f"{NEVER} against the careful loop: {name}, {work}", pairs, 1.05)


def first_batch(options: Options) -> Iterator[Row]:
    """Time a fresh process from `import esper` to the first batch of the default `grow`."""
    sides.warm_up()
    for name, work in chosen_workloads(options, ["mlp", "resnet20", "distilgpt2"]):
        with sides.saved(work) as path:
            start = partial(in_fresh_process, "fresh", "first_batch", path=path)
            times = [start() for _ in range(options.repeats)]
        three = Workload(work.model, work.train, [], 1, work.lr).with_steps(1, 3)
        most = 1 + sides.careful(three)
        target, met = f"under 1 s plus three batches: {most:.2f} s", median(times) < most
        yield Row(f"`import esper` to the first batch: {name}", f"{spread(times)} s", target, met)


def peak_memory(options: Options) -> Iterator[Row]:
    """Compare the peak memory of the default `grow` with that of the careful loop."""
    work = workload("distilgpt2", 0.4 * options.length)
    with sides.saved(work) as path:
        peak = partial(in_fresh_process, "fresh", "peak_memory", path=path)
        pairs = in_turn(options.repeats, partial(peak, grows=True), partial(peak, grows=False))
    yield cost(f"peak memory against the careful loop: distilgpt2, {work}", pairs, 1.2, "GB")


def grow(options: Options) -> Iterator[Row]:
    """Compare the default `grow` with the careful loop, for the same FLOPs."""
    for name, work in chosen_workloads(options, SMALL_AND_LARGE):
        pairs = in_turn(options.repeats, partial(sides.grown, work), partial(sides.careful, work))
        yield cost(f"default `grow` against the careful loop: {name}, {work}", pairs)


def attach(options: Options) -> Iterator[Row]:
    """Compare the careful loop with and without `attach`, beyond the FLOPs of the seeds."""
    sides.warm_up()
    for name, work in chosen_workloads(options, SMALL_AND_LARGE):
        pairs = in_turn(options.repeats, partial(_attached, work), partial(sides.careful, work))
        yield cost(f"`attach`, beyond its seeds' FLOPs: {name}, {work}", pairs)


def subnetwork(options: Options) -> Iterator[Row]:
    """Time `subnetwork` and its way back to the whole model."""

    def there_and_back(work: Workload) -> None:
        example = work.train[0][0]
        esper.subnetwork(work.model, example, train_examples=5000, quiet=True).to_full()

    sides.warm_up()
    for name, work in chosen_workloads(options, SMALL_AND_LARGE):
        side = partial(seconds_of, there_and_back, work)
        yield duration(f"`subnetwork` and `to_full`: {name}", options.repeats, side)


def exports(options: Options) -> Iterator[Row]:
    """Compare each export, which also checks its file, with PyTorch's own exporter."""
    for name, work in chosen_workloads(options, SMALL_AND_LARGE):
        result, example = work.with_steps(1, 1).grow(policy="never"), work.train[0][0]
        for kind in "pt2", "onnx":
            _import_exporter(kind)
            with tempfile.TemporaryDirectory() as folder:
                ours = partial(seconds_of, result.export, Path(folder, f"model.{kind}"))
                theirs = partial(seconds_of, _export, work.model.eval(), example, kind)
                pairs = in_turn(options.repeats, ours, theirs)
            yield cost(f"`export` to `.{kind}` against PyTorch's exporter: {name}", pairs)


def _on_cnns(options: Options, baseline: str, least: float, compiled: bool) -> Iterator[Row]:
    for name, work in chosen_workloads(options, CNNS):
        pairs = _never_growing(work, options.repeats, compiled)
        rates = [[work.examples / seconds for seconds in pair] for pair in pairs]
        yield speed(f"{NEVER} against {baseline}: {name}, {work}", rates, least)


def _never_growing(work: Workload, repeats: int, compiled: bool) -> list[list[float]]:
    ours = partial(sides.grown, work, policy="never", optimizer=work.optimizer)
    return in_turn(repeats, ours, partial(sides.careful, work, compiled))


def _attached(work: Workload) -> float:
    model, work, started = work.new_model(), work.with_channels_last(), time.perf_counter()
    controller = esper.attach(model, work.train[0][0], episode_length=work.steps, quiet=True)
    careful_loop.train(model, work, controller)
    seconds = sides.beyond_seeds(time.perf_counter() - started, controller.result())
    controller.detach()
    return seconds


@cache
def _import_exporter(kind: str) -> None:
    _export(nn.Linear(2, 2).eval(), torch.zeros(2, 2), kind)


def _export(model: nn.Module, example: torch.Tensor, kind: str) -> None:
    """Export a model for any batch size, as one would without Esper."""
    given = {"args": (example,), "dynamic_shapes": [{0: torch.export.Dim.DYNAMIC}]}
    with quietly():
        if kind == "onnx":
            torch.onnx.export(model, verbose=False, **given).model_proto.SerializeToString()
        else:
            torch.export.save(torch.export.export(model, **given), io.BytesIO())

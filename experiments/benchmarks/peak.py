"""This benchmark measures a core's peak FLOP/s, and the share of it that the 3×3 kernel reaches.

A time is the least of many whole calls, with a batch norm and a ReLU in it. Winograd's
method needs fewer products than a convolution is defined by, so the work is counted in two ways:

- *useful*: what a direct convolution needs. Taps on the padding are not counted. It can pass 100%.
- *executed*: the products that the kernel really makes, 36 for a tile of 4×4 and a pair of
  channels. The additions of its transforms are not counted.
"""

import time
from collections.abc import Callable
from functools import partial

import torch

from esper.kasmina.kernels import instruction_set, why_unavailable
from esper.kasmina.kernels.launching import Recording, launch
from esper.kasmina.kernels.operators import BLOCK, Activation, Features, Kind, Layer, run_layer

BATCH = 32
LAYERS = {  # inputs, outputs, and the input's side
    "mid block": (8, 16, 16),  # of the cifar10 host
    "late block": (16, 32, 8),
    "ResNet-20, first stage": (16, 16, 32),
    "ResNet-20, last stage": (64, 64, 8),
}
CONVOLUTION = Layer(Kind.CONVOLUTION, 1, (3, 1, 1, 1), (3, 1, 1, 1))
PRODUCTS = {"forward": 1, "backward": 2}  # the gradients of the input and of the weights


def passes(inputs: int, outputs: int, side: int) -> dict[str, Callable[[], object]]:
    """Return functions that run a norm, a ReLU and a convolution, forward and backward."""
    z = torch.randn(BATCH // BLOCK, inputs, side, side, BLOCK, requires_grad=True)
    weight, norm = torch.randn(outputs, inputs, 3, 3, requires_grad=True), torch.rand(4, inputs)
    x = Features((BATCH, inputs, side, side), z, None, *norm, 1e-5, Activation.RELU)
    forward = Recording(
        partial(run_layer, x, CONVOLUTION, (BATCH, outputs, side, side), weight, None, True)
    )
    results = (y := forward.replay()).z, *y.statistics
    backward = Recording(partial(torch.autograd.grad, results, (z, weight), results))
    backward.replay()  # the first replay of a recording does nothing
    return {"forward": forward.replay, "backward": backward.replay}


def least_seconds(calls: dict, turns: int) -> dict:
    """Return each call's shortest time. They take turns, so a slow spell affects all alike."""
    least = dict.fromkeys(calls, float("inf"))
    for _ in range(turns):
        for name, call in calls.items():
            for _ in range(3):  # the first warms the cache
                started = time.perf_counter()
                call()
                least[name] = min(least[name], time.perf_counter() - started)
    return least


def shares_of_peak(turns: int = 100) -> dict:
    """Return the peak in GFLOP/s and, by layer and direction, the time and both shares of it."""
    if reason := why_unavailable():
        raise SystemExit(f"The fused kernels cannot run: {reason}.")
    operations = torch.zeros((), dtype=torch.int64)
    calls = {"peak": partial(launch, "multiply_adds", (200_000, 0.5), operations, torch.zeros(()))}
    for name, layer in LAYERS.items():
        calls |= {(name, direction): call for direction, call in passes(*layer).items()}
    seconds = least_seconds(calls, turns)
    peak = operations.item() / seconds["peak"]
    layers = {name: {} for name in LAYERS}
    for name, (inputs, outputs, side) in LAYERS.items():
        for direction, products in PRODUCTS.items():
            taken = seconds[name, direction]
            share = 2 * products * BATCH * inputs * outputs / taken / peak  # of each tap
            layers[name][direction] = {
                "microseconds": taken * 1e6,
                "useful": share * (3 * side - 2) ** 2,
                "executed": share * 36 * (side // 4) ** 2,
            }
    return {"instruction_set": instruction_set(), "peak_gflops": peak / 1e9, "layers": layers}


if __name__ == "__main__":
    torch.set_num_threads(1)
    figures = shares_of_peak()
    print(f"{figures['instruction_set']}: a peak of {figures['peak_gflops']:.1f} GFLOP/s")
    for name, directions in figures["layers"].items():
        for direction, found in directions.items():
            line = "{microseconds:4.0f} µs, useful {useful:4.0%}, executed {executed:4.0%}"
            print(f"{name:22} {direction:8} {line.format(**found)}")

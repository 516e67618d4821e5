"""This benchmark measures a core's peak FLOP/s, and the share of it that the 3×3 kernel reaches.

A time is the least of many whole calls, with Python, pooling, batch norm and ReLU in it. Winograd's
method needs fewer products than a convolution is defined by, so the work is counted in two ways:

- *useful*: what a direct convolution needs. Taps on the padding are not counted. It can pass 100%.
- *executed*: the products that the kernel really makes, 16 for a tile of 2×2 and a pair of
  channels. The additions of its transforms are not counted.
"""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from esper.kasmina.kernels import instruction_set, why_unavailable
from esper.kasmina.kernels.convolution import conv_unit, norm_inputs
from esper.kasmina.kernels.layout import in_lanes
from esper.kasmina.kernels.operators import launch

BATCH = 32
LAYERS = {  # of the cifar10 host: inputs, outputs, the input's side, and whether it pools
    "mid block": (8, 16, 16, True),
    "late block": (16, 32, 8, True),
    "mid seed": (16, 16, 8, False),
    "late seed": (32, 32, 4, False),
}
PRODUCTS = {"forward": 1, "backward": 2}  # the gradients of the input and of the weights


def passes(inputs: int, outputs: int, side: int, pools: bool) -> dict[str, Callable[[], object]]:
    """Return functions that run one fused convolution unit forward and backward."""
    x = in_lanes(torch.randn(BATCH, inputs, side, side)).requires_grad_()
    conv = nn.Conv2d(inputs, outputs, 3).to(memory_format=torch.channels_last)
    forward = partial(conv_unit, x, conv.weight, norm_inputs(nn.BatchNorm2d(outputs)), pools)
    y = forward()
    gradient = torch.randn_like(y)
    return {"forward": forward, "backward": torch.no_grad()(lambda: y.grad_fn.apply(gradient))}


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


def shares_of_peak(turns: int = 500) -> dict:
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
    for name, (inputs, outputs, side, _) in LAYERS.items():
        for direction, products in PRODUCTS.items():
            taken = seconds[name, direction]
            share = 2 * products * BATCH * inputs * outputs / taken / peak  # of each tap
            layers[name][direction] = {
                "microseconds": taken * 1e6,
                "useful": share * (3 * side - 2) ** 2,
                "executed": share * 16 * (side // 2) ** 2,
            }
    return {"instruction_set": instruction_set(), "peak_gflops": peak / 1e9, "layers": layers}


if __name__ == "__main__":
    torch.set_num_threads(1)
    figures = shares_of_peak()
    print(f"{figures['instruction_set']}: a peak of {figures['peak_gflops']:.1f} GFLOP/s")
    for name, directions in figures["layers"].items():
        for direction, found in directions.items():
            line = "{microseconds:4.0f} µs, useful {useful:4.0%}, executed {executed:4.0%}"
            print(f"{name:10} {direction:8} {line.format(**found)}")

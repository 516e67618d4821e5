"""Provides mixed-precision training for a model and the modules added to it (seeds)."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from esper.kasmina.seeds.seed import Seed


def amp_dtype(name: str | None, device: torch.device) -> torch.dtype | None:
    """Return the autocast dtype for a name like "bfloat16" or "auto", or None for full precision.

    `auto` is bfloat16, which needs no gradient scaling, unless the GPU would only emulate it.
    """
    if name == "auto":
        too_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
        return torch.float16 if too_old else torch.bfloat16
    dtype: torch.dtype | None = getattr(torch, name) if name else None
    return dtype


@contextmanager
def autocast(device: torch.device, dtype: torch.dtype | None) -> Iterator[None]:
    """Run a block under `torch.autocast` with a fresh cache, or without it if `dtype` is None.

    PyTorch keeps its low-precision copies of the weights until the outermost `autocast` ends. So
    inside a caller's, the model would never see an update, unless they are dropped here.
    """
    torch.clear_autocast_cache()
    with torch.autocast(device.type, dtype) if dtype else nullcontext():
        yield


class SeedUnscaler:
    """Removes float16's loss scale from added modules' gradients, and zeroes any overflow.

    Only a seed that affects the model's output reports its overflow to the scaler, so that a seed
    in TRAINING cannot change how the model trains.
    """

    def __init__(self, scaler: torch.amp.GradScaler) -> None:
        self._scaler = scaler
        self._unscaled: dict[int, Tensor] = {}  # this batch's gradients, by id
        self._overflows: list[Tensor] = []
        # A scaler learns of an overflow only from an optimizer's gradients.
        self._dummy_optimizer = torch.optim.SGD([torch.zeros(())], lr=0.0)

    def unscale(self, seeds: Iterable[Seed]) -> None:
        """Divide the added modules' gradients by the loss scale, at most once in a batch."""
        for seed in seeds:
            present = (each.grad for each in seed.parameters() if each.grad is not None)
            if not (gradients := [each for each in present if id(each) not in self._unscaled]):
                continue
            finite = torch.stack([each.isfinite().all() for each in gradients]).all()
            scale = self._scaler.scale(torch.ones((), device=finite.device))
            for each in gradients:
                self._unscaled[id(each)] = each.copy_(torch.where(finite, each / scale, 0))
            self._overflows.append(~finite & (seed.alpha > 0))

    def report_overflow(self) -> None:
        """Tell the `GradScaler`, before its `update`, if an added module's gradient overflowed."""
        overflows, self._overflows, self._unscaled = self._overflows, [], {}
        if overflows:
            gradient = torch.where(torch.stack(overflows).any(), torch.inf, 0.0)
            flag = torch.zeros_like(gradient)
            flag.grad = gradient
            self._dummy_optimizer.param_groups[0]["params"] = [flag]
            self._scaler.unscale_(self._dummy_optimizer)

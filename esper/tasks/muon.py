"""Implements Muon for chosen matrices and AdamW for all other weights, as one optimizer.

`torch.optim.Muon` takes no convolutions, needs a second optimizer beside it, and works in
bfloat16, which most CPUs only emulate.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

BETAS = (0.9, 0.99)  # Muon's momentum is the first
WEIGHT_DECAY = 0.01
ADAMW = {"beta1": BETAS[0], "beta2": BETAS[1], "eps": 1e-8, "amsgrad": False, "maximize": False}
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Keller Jordan's coefficients
NEWTON_SCHULZ_STEPS = 5
UPDATE_RMS = 0.2  # about that of AdamW's updates, so that one learning rate suits both


class MuonAdamW(Optimizer):
    """An optimizer that applies Muon to the parameter groups flagged "muon", and AdamW to the rest.

    Weights may be complex, and gradients sparse. A state of all zeros is a fresh start.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"weight_decay": WEIGHT_DECAY, "muon": False})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Update every parameter that has a gradient."""
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            update = self._muon if group["muon"] else self._adamw
            weights = [each for each in group["params"] if each.grad is not None]
            update(weights, group["lr"], group["weight_decay"])
        return loss

    def _adamw(self, weights: list[Tensor], lr: float, weight_decay: float) -> None:
        by_kernel = defaultdict(list)
        for weight in weights:
            state, gradient = self.state[weight], _dense_gradient(weight)
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=weight.device)
                state["exp_avg"] = torch.zeros_like(weight)
                state["exp_avg_sq"] = torch.zeros_like(weight)
            device, mean = weight.device, state["exp_avg"]
            if state["step"].device != device:  # a loaded state has it on the CPU
                state["step"] = state["step"].to(device)
            # The fused kernel takes only real numbers, and reads its tensors in memory order.
            is_fused = (
                (weight.is_cpu or weight.is_cuda)
                and not weight.is_complex()
                and weight.stride() == gradient.stride() == mean.stride()
            )
            row = weight, gradient, mean, state["exp_avg_sq"], state["step"]
            by_kernel[is_fused, device, weight.dtype].append(row)
        settings: dict[str, Any] = ADAMW | {"lr": lr, "weight_decay": weight_decay}
        for (is_fused, _, _), rows in by_kernel.items():
            members, gradients, means, squares, steps = map(list, zip(*rows, strict=True))
            if is_fused:  # directly, since `adamw` takes longer than a small model's update
                torch._foreach_add_(steps, 1)
                torch._fused_adamw_(members, gradients, means, squares, [], steps, **settings)
            else:
                adamw(members, gradients, means, squares, [], steps, foreach=False, **settings)

    def _muon(self, weights: list[Tensor], lr: float, weight_decay: float) -> None:
        if not weights:
            return
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["exp_avg"] = torch.zeros_like(weight)
        gradients = [_dense_gradient(each) for each in weights]
        means = [self.state[each]["exp_avg"] for each in weights]
        torch._foreach_lerp_(means, gradients, 1 - BETAS[0])
        nesterov = torch._foreach_lerp(gradients, means, BETAS[0])
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        alike = defaultdict(list)  # matrices of one shape share their products
        for weight, direction in zip(weights, nesterov, strict=True):
            matrix = direction.flatten(1)
            is_tall = matrix.size(0) > matrix.size(1)
            matrix = matrix.T if is_tall else matrix
            alike[matrix.shape, matrix.device].append((weight, is_tall, matrix))
        for (shape, _), members in alike.items():
            updates = orthogonalised(torch.stack([matrix.float() for *_, matrix in members]))
            for (weight, is_tall, _), update in zip(members, updates, strict=True):
                update = (update.T if is_tall else update).reshape(weight.shape)
                weight.add_(update, alpha=-lr * UPDATE_RMS * shape[1] ** 0.5)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Return a batch of wide matrices made nearly orthogonal by Newton-Schulz iteration."""
    a, b, c = NEWTON_SCHULZ
    with torch.autocast(matrices.device.type, enabled=False):
        matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
        for _ in range(NEWTON_SCHULZ_STEPS):
            gram = torch.bmm(matrices, matrices.mT)
            polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            matrices = torch.baddbmm(matrices, polynomial, matrices, beta=a)
    return matrices


def muon_flops(shape: Sequence[int]) -> int:
    """Count the FLOPs of the products in one Muon update of a weight of this shape."""
    short, long = sorted((shape[0], torch.Size(shape[1:]).numel()))
    return NEWTON_SCHULZ_STEPS * (4 * short**2 * long + 2 * short**3)


def _dense_gradient(weight: Tensor) -> Tensor:
    gradient = weight.grad
    assert gradient is not None
    is_plain = gradient.layout is torch.strided and not gradient.is_conj()
    return gradient if is_plain else gradient.to_dense().resolve_conj()

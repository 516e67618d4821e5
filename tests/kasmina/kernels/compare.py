"""Runs a module on the kernels, and a copy of it on PyTorch in double precision."""

from contextlib import nullcontext
from copy import deepcopy

import torch
from torch import nn

from esper.kasmina.kernels.mode import FusedMode

KINDS = ("Convolution", "NativeBatchNorm", "NativeGroupNorm", "MaxPool", "AvgPool", "Adaptive")
KINDS += ("Relu", "Hardtanh", "Silu", "Gelu")


def randomised(module):
    """No weight stays at 0 or 1, where a missing term would not show."""
    with torch.no_grad():
        for each in module.modules():
            if isinstance(each, nn.modules.batchnorm._BatchNorm | nn.GroupNorm | nn.Linear):
                for parameter in each.parameters():
                    parameter.add_(0.3 * torch.randn_like(parameter))
            if getattr(each, "running_mean", None) is not None:
                each.running_mean.normal_(std=0.3)
                each.running_var.uniform_(0.5, 2)
    return module


def nodes_of(output):
    """The names of all that its backward pass would run."""
    names, waiting = set(), [output.grad_fn]
    while waiting:
        if node := waiting.pop():
            names.add(node.name())
            waiting += [following for following, _ in node.next_functions]
    return names


def outcome(module, x, gradient, mode=nullcontext):
    x = x.detach().requires_grad_(x.requires_grad)
    with mode():
        output = module(x)
    output = output.clone()
    output.backward(gradient.to(x.dtype))
    gradients = {f"d {name}": each.grad for name, each in module.named_parameters()}
    with torch.no_grad(), mode():
        unrecorded = module(x)
    found = {"output": output, "unrecorded": unrecorded.clone(), "d input": x.grad}
    return found | gradients | dict(module.named_buffers())


def assert_same_as_pytorch(module, x, unserved=()):
    """Of PyTorch's own operators on maps, only `unserved` may have run."""
    reference = deepcopy(module).double()
    gradient = torch.randn_like(deepcopy(module)(x))
    fused = outcome(module, x, gradient, FusedMode)
    nodes = nodes_of(fused["output"])
    assert "_LayerBackward" in nodes
    assert {kind for kind in KINDS if any(node.startswith(kind) for node in nodes)} == set(unserved)
    for name, value in outcome(reference, x.double().contiguous(), gradient).items():
        if value is None:
            assert fused[name] is None, name
        else:
            assert fused[name].shape == value.shape, name
            error, size = (fused[name] - value).abs().max(), value.abs().max()
            assert error <= 5e-4 * max(size, 1), name

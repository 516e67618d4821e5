"""Runs a module on the kernels, and a copy of it on PyTorch in double precision."""

from copy import deepcopy

import torch
from torch import nn

from esper.kasmina.kernels.layout import in_lanes
from esper.kasmina.kernels.modules import fuse


def randomised(module):
    """No weight stays at 0 or 1, where a missing term would not show."""
    with torch.no_grad():
        for each in module.modules():
            if isinstance(each, nn.modules.batchnorm._BatchNorm | nn.GroupNorm | nn.Linear):
                for parameter in each.parameters():
                    parameter.add_(0.3 * torch.randn_like(parameter))
            if hasattr(each, "running_mean"):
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


def outcome(module, x, gradient):
    x = x.detach().requires_grad_()
    output = module(x)
    output.backward(gradient.to(x.dtype))
    gradients = {f"d {name}": each.grad for name, each in module.named_parameters()}
    with torch.no_grad():
        unrecorded = module(x)
    found = {"output": output, "unrecorded": unrecorded, "d input": x.grad}
    return found | gradients | dict(module.named_buffers())


def both_outcomes(module, x, node):
    reference = deepcopy(module).double()
    gradient = torch.randn_like(deepcopy(module)(x))
    fused = outcome(fuse(module), in_lanes(x), gradient)
    assert f"{node}Backward" in nodes_of(fused["output"])
    return fused, outcome(reference, x.double().contiguous(), gradient)


def assert_same_as_pytorch(module, x, node):
    fused, expected = both_outcomes(module, x, node)
    for name, value in expected.items():
        if value is None:
            assert fused[name] is None, name
        else:
            error, size = (fused[name] - value).abs().max(), value.abs().max()
            assert error <= 2e-4 * max(size, 1), name

"""Makes a seed fit the part of the host that it joins."""

from itertools import takewhile

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from esper.kasmina.grown import bare_host
from esper.kasmina.hosts import CNNHost
from esper.kasmina.ownership import own_modules
from esper.kasmina.seed import Seed

_PRECISIONS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@torch.inference_mode(False)  # weights that were made during a validation could never learn
def match_host(seed: Seed, host: nn.Module) -> Seed:
    """Give a seed its site's device and precision, and its host's mode and memory format.

    It is never cast to float16, in which an optimizer's statistics underflow.
    """
    weight = _nearest_weight(bare_host(host), seed.site.submodule)
    is_usable = weight.dtype in _PRECISIONS[1:]
    seed.to(weight.device, weight.dtype if is_usable else None).train(host.training)
    if isinstance(host, CNNHost):  # other hosts may rely on `view`, which needs the usual layout
        host.adapt(seed)
    return seed


def _nearest_weight(host: nn.Module, submodule: str) -> Tensor:
    """Return a submodule's last weight or, if it has none, the last one before it."""
    modules, site = own_modules(host).values(), host.get_submodule(submodule)
    so_far = [*takewhile(lambda each: each is not site, modules), *own_modules(site).values()]
    weights = [each for module in so_far for each in module.parameters(recurse=False)]
    # Norms are often kept in float32 among layers of less.
    weights = [each for each in weights if is_lazy(each) or each.dim() > 1]
    weights = [each for each in weights if each.dtype in _PRECISIONS]
    return weights[-1] if weights else next(host.parameters())

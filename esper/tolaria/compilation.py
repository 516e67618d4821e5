"""`torch.compile` for a host that is still growing."""

from types import MethodType

import torch
from torch import nn

from esper.kasmina.hosts import SegmentedHost
from esper.leyline.slots import Sites
from esper.patches import allow_recompilations


def compile_blocks(host: nn.Module, sites: Sites) -> None:
    """Compile the insides of a built-in host's blocks, or of another's sites.

    Slots hook onto their outputs and stay eager, so a seed that germinates later takes effect,
    and neither a new seed nor a new alpha causes a recompilation.
    """
    if isinstance(host, SegmentedHost):
        blocks = list(host.blocks)
    else:
        blocks = [host.get_submodule(site.submodule) for site in sites.values()]
    # Blocks share one `forward`, and each needs graphs for training and for scoring.
    allow_recompilations(8 * len(blocks))
    for block in blocks:
        if isinstance(block.forward, MethodType):  # it stays one, so a copy runs its own weights
            block.forward = MethodType(torch.compile(block.forward.__func__, dynamic=False), block)

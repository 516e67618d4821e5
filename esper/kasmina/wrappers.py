"""What PyTorch puts around a model to compile it or to spread it over devices."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from esper.errors import ConfigError

# By name, since these are slow to import.
_SHARDED = {"FullyShardedDataParallel", "FSDPModule"}


def unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, DistributedDataParallel):
        return unwrapped(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else unwrapped(compiled)


def check_wrappers(model: nn.Module) -> None:
    for module in model.modules():
        if any(kind.__name__ in _SHARDED for kind in type(module).__mro__):
            raise cannot_spread("FSDP")
        if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
            raise cannot_spread("DataParallel")


def cannot_spread(name: str) -> ConfigError:
    return ConfigError(
        f"A model cannot grow under {name}, which would not spread a new seed over the devices. "
        "Use DistributedDataParallel."
    )


def make_compiler_see_hooks() -> None:
    """By default a graph is reused for any model of its class, even one that has gained a hook."""
    if torch._dynamo.config.skip_nnmodule_hook_guards:
        torch._dynamo.config.skip_nnmodule_hook_guards = False
        torch.compiler.reset()

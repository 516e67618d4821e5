"""This module unwraps compiled and distributed models, and refuses FSDP and `DataParallel`."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from esper.errors import ConfigError

# Matched by name, since these classes are slow to import.
_SHARDED = {"FullyShardedDataParallel", "FSDPModule"}


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside any `DistributedDataParallel` and `torch.compile` wrappers."""
    if isinstance(model, DistributedDataParallel):
        return unwrapped(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else unwrapped(compiled)


def check_wrappers(model: nn.Module) -> None:
    """Raise `ConfigError` if a model uses FSDP, or `DataParallel` over several devices."""
    for module in model.modules():
        if any(kind.__name__ in _SHARDED for kind in type(module).__mro__):
            raise cannot_spread("FSDP")
        if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
            raise cannot_spread("DataParallel")


def cannot_spread(name: str) -> ConfigError:
    """Return an error that says modules cannot be added under the named kind of parallelism."""
    return ConfigError(
        f"A model cannot grow under {name}, which would not spread a new seed over the devices. "
        "Use DistributedDataParallel."
    )

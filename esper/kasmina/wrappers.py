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
    """Refuse a model that is sharded by FSDP, or split over devices by `DataParallel`."""
    for module in model.modules():
        if any(kind.__name__ in _SHARDED for kind in type(module).__mro__):
            raise cannot_spread("FSDP")
        if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
            raise cannot_spread("DataParallel")


def cannot_spread(name: str) -> ConfigError:
    """Build the error for a kind of parallel training under which a model cannot grow."""
    return ConfigError(
        f"A model cannot grow under {name}, which would not spread a new seed over the devices. "
        "Use DistributedDataParallel."
    )

"""Mixed precision and compilation for hosts."""

import torch
from torch import nn

from esper.config import HardwareConfig


def amp_dtype(hardware: HardwareConfig, device: torch.device) -> torch.dtype | None:
    if not hardware.amp:
        return None
    if hardware.amp_dtype == "auto":
        return torch.float16 if device.type == "cuda" else torch.bfloat16
    dtype: torch.dtype = getattr(torch, hardware.amp_dtype)
    return dtype


def compile_submodules(host: nn.Module, names: list[str]) -> None:
    """Compile the insides of these submodules only.

    Slots hook onto their outputs and stay eager, so a seed that germinates later takes effect,
    and neither a new seed nor a new alpha causes a recompilation.
    """
    # Blocks share one `forward`, and each needs graphs for training and for scoring.
    limits = torch._dynamo.config
    limits.recompile_limit = max(limits.recompile_limit, 8 * len(names))
    for name in names:
        submodule = host.get_submodule(name)
        submodule.forward = torch.compile(submodule.forward, dynamic=False)

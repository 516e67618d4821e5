"""A model that has finished growing."""

from typing import Any

import torch
from torch import Tensor, nn

from esper.kasmina.hosts import CNNHost
from esper.kasmina.ownership import close_if_empty, numbered_seeds, put_seeds, sites_in
from esper.kasmina.seed import DESCRIPTION_KEY
from esper.kasmina.wrappers import unwrapped


class GrownModel(nn.Module):
    """A grown model, called as its host is.

    Args:
        host: The model itself, with its own methods and attributes. It owns the seeds.
    """

    def __init__(self, host: nn.Module) -> None:
        super().__init__()
        self.host = host
        self.training = host.training
        self.register_load_state_dict_pre_hook(_rename_first_format)  # type: ignore[no-untyped-call]

    @property
    def grafts(self) -> nn.ModuleList:
        """The seeds, each with its `blueprint`, `style` and `alpha`."""
        return nn.ModuleList(seed for _, seed in numbered_seeds(self.host))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.host(*args, **kwargs)


def bare_host(model: nn.Module) -> nn.Module:
    """The module whose submodules' names the slots go by, even when a model grows a second time."""
    model = unwrapped(model)
    return bare_host(model.host) if isinstance(model, GrownModel) else model


def as_grown(model: nn.Module) -> GrownModel:
    """The model itself, in evaluation mode and without the seeds that it does not use."""
    drop_unused_seeds(host := bare_host(model))
    if isinstance(host, CNNHost):  # it trains with its channels last, which safetensors refuses
        host.to(memory_format=torch.contiguous_format)
    return GrownModel(host).eval()


def drop_unused_seeds(host: nn.Module) -> None:
    for site, seeds in sites_in(host).items():
        put_seeds(site, {n: None for n, seed in seeds.by_number.items() if not seed.alpha})
        close_if_empty(site)


def _rename_first_format(model: GrownModel, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Format 1 has the seeds beside the host, as `grafts.0.seed`, and without descriptions."""
    if not any(key.startswith(f"{prefix}grafts.") for key in state):
        return
    names = {module: name for name, module in model.named_modules()}
    for number, seed in enumerate(model.grafts):
        old, new = f"{prefix}grafts.{number}.", f"{prefix}{names[seed]}."
        state[new + DESCRIPTION_KEY] = seed.get_extra_state()
        for key in [key for key in state if key.startswith(old)]:
            part, _dot, rest = key.removeprefix(old).partition(".")
            state[f"{new}{'body' if part == 'seed' else part}.{rest}"] = state.pop(key)

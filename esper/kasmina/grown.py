"""A model that has finished growing: its host, and the seeds that it kept, at fixed weights."""

from typing import Any

from torch import nn

from esper.kasmina.blending import blend
from esper.kasmina.calls import features_of, with_features
from esper.kasmina.sites import SlotSite
from esper.leyline.actions import BlendStyle


class Graft(nn.Module):
    def __init__(
        self,
        site: SlotSite,
        blueprint: str,
        style: BlendStyle,
        alpha: float,
        seed: nn.Module,
        gate: nn.Module | None,
    ) -> None:
        super().__init__()
        self.site, self.blueprint, self.style, self.alpha = site, blueprint, style, alpha
        self.seed, self.gate = seed, gate

    def on_output(self, _submodule: nn.Module, _inputs: Any, output: Any) -> Any:
        h = features_of(output)
        return with_features(output, blend(self.style, h, self.seed(h), self.alpha, self.gate))

    def extra_repr(self) -> str:
        return f"{self.blueprint} on {self.site.submodule}, {self.style}, alpha={self.alpha:g}"


class GrownModel(nn.Module):
    """Called as its host is. The seeds are hooked on, so the host's own methods use them too."""

    def __init__(self, host: nn.Module) -> None:
        super().__init__()
        self.host = host
        self.grafts: Any = nn.ModuleList()
        self.training = host.training

    def add(self, graft: Graft) -> None:
        self.grafts.append(graft.train(self.training))
        self.host.get_submodule(graft.site.submodule).register_forward_hook(graft.on_output)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.host(*args, **kwargs)


def bare_host(model: nn.Module) -> nn.Module:
    """The module whose submodules' names the slots go by, even when a model grows a second time."""
    return model.host if isinstance(model, GrownModel) else model

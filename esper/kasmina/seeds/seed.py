"""This module defines `Seed`, which wraps layers added to a model and fades their output in."""

import json
from typing import Any, Self

import torch
from torch import Tensor, nn

from esper.config.registry import with_settings
from esper.errors import ConfigError
from esper.kasmina.hosts.attention import AttentionContext
from esper.kasmina.hosts.layers import Blueprint, MixesPositions, channel_means, overridable
from esper.kasmina.seeds.registry import (
    BlueprintRegistry,
    BlueprintsByTopology,
    Configured,
    configured,
)
from esper.leyline.actions import BlendStyle
from esper.leyline.layouts import LAYOUTS, TOPOLOGIES
from esper.leyline.slots import SlotSite
from esper.leyline.stages import SeedStage

SEED_FORMAT = 1
DESCRIPTION_KEY = "_extra_state"  # PyTorch's name for what `get_extra_state` gives
_FIRST_LAYOUTS = {"cnn": "2d", "transformer": "tokens_causal"}  # of seeds that name only a topology


class Seed(nn.Module):
    """A seed is a module added to a model in training, whose output is mixed in by weight `alpha`.

    At alpha 0 it returns its input exactly. In the TRAINING stage it then still learns, from the
    gradient that it would get at alpha 1.
    """

    def __init__(self, site: SlotSite, blueprint: str, body: nn.Module) -> None:
        super().__init__()
        self.site, self.blueprint, self.body = site, blueprint, body
        self.kwargs: dict[str, Any] = {}  # the blueprint's settings
        self.gate: nn.Module | None = None
        self.style, self.alpha, self.stage = BlendStyle.SIGMOID_ADD, 0.0, SeedStage.GERMINATED
        self.ablated = False
        self.layout = LAYOUTS[site.layout]
        order = self.layout.order
        self._order = None if order == tuple(sorted(order)) else order
        self._back = tuple(order.index(axis) for axis in range(len(order)))

    @classmethod
    def new(cls, site: SlotSite, name: str, blueprint: Blueprint) -> Self:
        """Return a new module of the given kind, sized for the layer that it will follow."""
        if isinstance(blueprint, BlueprintsByTopology):
            blueprint = blueprint.by_topology[site.topology]
        build = with_settings(f"The blueprint {name}", blueprint, {}, arguments=1)
        seed = cls(site, name, build(site.width))
        seed.kwargs = dict(blueprint.kwargs) if isinstance(blueprint, Configured) else {}
        return seed

    @classmethod
    def described(cls, about: dict[str, Any]) -> Self:
        """Build an added module from its saved description, with freshly initialised weights."""
        site, name = _site(about), about["blueprint"]
        blueprints = BlueprintRegistry.blueprints(site.topology)
        if name not in blueprints:
            raise ConfigError(f"A saved seed needs the blueprint {name!r}. Register it.")
        seed = cls.new(site, name, configured(blueprints, {name: about.get("kwargs", {})})[name])
        seed.set(BlendStyle(about["style"]), float(about["alpha"]), SeedStage[about["stage"]])
        return seed

    @property
    def seed(self) -> nn.Module:
        """This is an older name for `body`, the layers that this added module runs."""
        return self.body

    @property
    def attends(self) -> bool:
        """This tells whether the added module mixes tokens, and so needs masks and a cache."""
        return isinstance(self.body, MixesPositions) and "T" in self.layout.axes

    def forward(self, h: Tensor, context: AttentionContext | None = None) -> Tensor:
        """Return the features with this module's output mixed in, or unchanged if it is off."""
        if self.alpha > 0 and not self.ablated:
            return self._blended(h, self.alpha, context)
        if self.training and self.stage is SeedStage.TRAINING:
            return straight_through(h, self._blended(h.detach(), 1, context))
        return h

    def set(self, style: BlendStyle, alpha: float, stage: SeedStage) -> None:
        """Set how, and how strongly, this module's output is mixed in, and its training stage."""
        self.style, self.alpha, self.stage = style, alpha, stage
        if style is not BlendStyle.GATED_GATE:
            self.gate = None
        elif self.gate is None:
            self.gate = SampleGate(self.site.width, TOPOLOGIES[self.layout.topology].index("C"))

    def view(self) -> "Seed":
        """Return a copy that shares this module's parameters but has its own mixing weight."""
        view = Seed(self.site, self.blueprint, self.body)
        view.kwargs, view.gate = self.kwargs, self.gate
        view.set(self.style, self.alpha, self.stage)
        return view

    def is_built_like(self, other: "Seed") -> bool:
        """Tell whether another added module has the same layers and shapes as this one."""
        return _build(self._description()) == _build(other._description())

    def get_extra_state(self) -> Tensor:
        """Return this module's type, location and mixing weight as a tensor, for `state_dict`.

        It holds JSON bytes, since safetensors takes only tensors.
        """
        text = json.dumps(self._description())
        return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Restore how this module's output is mixed in, and its stage, from a `state_dict`."""
        about = read_description(state)
        if _build(about) != _build(self._description()):
            raise ConfigError(
                f"The state has another kind of seed in place of {self.extra_repr()}. "
                "Load it with esper.load_state_dict(model, state_dict)."
            )
        self.set(BlendStyle(about["style"]), about["alpha"], SeedStage[about["stage"]])

    def extra_repr(self) -> str:
        """Return this module's type, the layer it follows and its mixing weight, for `repr`."""
        return f"{self.blueprint} on {self.site.submodule}, {self.style}, alpha={self.alpha:g}"

    def _description(self) -> dict[str, Any]:
        return {
            "format": SEED_FORMAT,
            "site": {key: getattr(self.site, key) for key in ("submodule", "width", "layout")},
            "blueprint": self.blueprint,
            **({"kwargs": self.kwargs} if self.kwargs else {}),
            "style": self.style.value,
            "alpha": self.alpha,
            "stage": self.stage.name,
        }

    def _blended(self, h: Tensor, alpha: float, context: AttentionContext | None) -> Tensor:
        """Run this module's layers on `h`, and return `h` with their output mixed in by `alpha`."""
        own = h if self._order is None else h.permute(self._order)
        precision = next(self.parameters(), h).dtype
        if precision is not h.dtype and not _is_autocast(h):
            own = own.to(precision)
        blended = blend(self.style, own, self._bodys_output(own, context), alpha, self.gate)
        if self._order is not None:
            blended = blended.permute(self._back).contiguous()  # the host may rely on `view`
        return blended if own.dtype is h.dtype else blended.to(h.dtype)

    def _bodys_output(self, h: Tensor, context: AttentionContext | None) -> Tensor:
        if isinstance(body := self.body, MixesPositions):
            output: Tensor = body(h, context or AttentionContext(self.layout.causal))
        else:
            output = body(h)
        if output.shape != h.shape:
            raise ConfigError(
                f"The blueprint {self.blueprint} must keep the shape of its input, "
                f"and turns {tuple(h.shape)} into {tuple(output.shape)}."
            )
        return output


def _is_autocast(h: Tensor) -> bool:
    return not h.is_meta and torch.is_autocast_enabled(h.device.type)


def _site(about: dict[str, Any]) -> SlotSite:
    site = about["site"]
    layout = site.get("layout") or _FIRST_LAYOUTS[site["topology"]]
    return SlotSite(site["submodule"], site["width"], layout)


def _build(about: dict[str, Any]) -> tuple[object, ...]:
    """Return the fields of a saved description that fix an added module's layers and shapes."""
    is_gated = about["style"] == BlendStyle.GATED_GATE
    blueprint = about["blueprint"], about.get("kwargs")
    return _site(about).layout, about["site"]["width"], blueprint, is_gated


def read_description(state: Tensor) -> dict[str, Any]:
    """Decode the JSON description that an added module stores in its `state_dict`."""
    try:
        about: dict[str, Any] = json.loads(bytes(state.to(torch.uint8).tolist()))
        newer = about["format"] > SEED_FORMAT
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ConfigError(
            f"A seed's {DESCRIPTION_KEY} is damaged. It is text: copy it, and never average it."
        ) from None
    if newer:
        raise ConfigError(f"A seed has format {about['format']}; upgrade Esper to open it.")
    return about


class SampleGate(nn.Module):
    """This learned gate scales an added module's output by 0 to 1, for each image or token."""

    def __init__(self, channels: int, axis: int = -1) -> None:
        """Build a gate for features whose channels are on `axis`."""
        super().__init__()
        self.axis = axis
        self.score = nn.Linear(channels, 1)
        nn.init.zeros_(self.score.weight)
        nn.init.constant_(self.score.bias, 1.0)

    def forward(self, h: Tensor) -> Tensor:
        """Return a weight from 0 to 1 per image or token, to scale an added module's output."""
        if h.dim() != 4:  # pooling over a sequence would read its padding, and its later positions
            return torch.sigmoid(self.score(h.movedim(self.axis, -1))).movedim(-1, self.axis)
        return torch.sigmoid(self.score(channel_means(h)))[:, :, None, None]  # (B, 1, 1, 1)


def blend(style: BlendStyle, h: Tensor, s: Tensor, alpha: float, gate: nn.Module | None) -> Tensor:
    """Return the model's features `h` with an added module's output `s` mixed in by `alpha`."""
    s = s.to(h.dtype)  # under autocast, a norm returns float32
    if style is BlendStyle.LINEAR_MULTIPLY:
        return torch.addcmul(h, h, torch.tanh(s - h), value=alpha)
    if style is BlendStyle.GATED_GATE:
        assert gate is not None
        return torch.addcmul(h, gate(h), s - h, value=alpha)
    return s if alpha == 1 else torch.lerp(h, s, alpha)


class _StraightThrough(torch.autograd.Function):
    """This passes on its first input, and gives the gradient to both inputs."""

    # `h + (x - x.detach())` would pass a diverged seed's NaN on to the host.
    @staticmethod
    def forward(ctx: Any, h: Tensor, unseen: Tensor) -> Tensor:
        return h.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient


@overridable
def at_slot(h: Tensor) -> Tensor:
    """Return `h`, which is the output of a layer that a seed may follow."""
    return h


@overridable
def straight_through(h: Tensor, unseen: Tensor) -> Tensor:
    """Return `h` unchanged, and give `unseen` the same gradient as `h` in the backward pass."""
    # An autograd function gives the fused kernels' maps no gradient, but their view is ordinary.
    output: Tensor = _StraightThrough.apply(h, unseen.view_as(unseen))
    return output

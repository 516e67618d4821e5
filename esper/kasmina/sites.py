"""Where slots can sit in any model, found by running it once."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from esper.errors import ConfigError, users_code
from esper.kasmina.calls import Inputs, call, features_of, with_batch_size
from esper.leyline.slots import SLOT_ORDER

PROBE_BATCH = 3
SHAPES = "(batch, channels, height, width) or (batch, tokens, features)"


@dataclass(frozen=True)
class SlotSite:
    """Where a slot sits: on the output of this submodule, which has this many channels."""

    submodule: str
    width: int
    topology: str = "cnn"


Sites = dict[str, SlotSite]  # by slot


def find_sites(host: nn.Module, example: Inputs, names: Sequence[str] | None = None) -> Sites:
    """The named submodules, or else an early, a mid and a late one.

    Up to three become the last of early, mid and late, in the order in which they run. More
    keep their own names.
    """
    survey, names = _survey(host, example), [names] if isinstance(names, str) else names
    chosen = _pick(survey) if names is None else _check(names, survey, dict(host.named_modules()))
    slots = SLOT_ORDER[-len(chosen) :] if len(chosen) <= len(SLOT_ORDER) else chosen
    return {slot: survey.usable[name].site for slot, name in zip(slots, chosen, strict=True)}


def topology_of(sites: Sites) -> str:
    return next(iter(sites.values())).topology


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """In evaluation mode for a while. Each submodule then gets its own mode back."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@dataclass(frozen=True)
class _Place:
    site: SlotSite
    layers_before: int  # convolutions and linear maps
    has_extent: bool  # more than one pixel or token


@dataclass
class _Survey:
    usable: dict[str, _Place] = field(default_factory=dict)  # in the order in which they end
    unusable: dict[str, str] = field(default_factory=dict)  # and why
    layers: int = 0
    latest: nn.Module | None = None  # of the modules that show which axis holds the channels
    channels: int = 0  # in its output

    def note(self, name: str, module: nn.Module, _inputs: Any, output: Any) -> None:
        h = features_of(output)
        is_tensor = isinstance(h, Tensor) and h.is_floating_point()
        self.layers += _is_layer(module)
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Linear):
            self.latest, self.channels = module, len(module.weight)
        elif isinstance(module, nn.LayerNorm):
            self.latest, self.channels = module, module.normalized_shape[-1]
        if name in self.usable or name in self.unusable:
            self.usable.pop(name, None)
            self.unusable[name] = "is called more than once in a forward pass"
        elif not is_tensor:
            self.unusable[name] = f"returns no floating-point tensor of shape {SHAPES}"
        elif h.dim() not in (3, 4) or len(h) != PROBE_BATCH or self._is_sideways(h.shape):
            shape = f"{tuple(h.shape)} for a batch of {PROBE_BATCH}"
            self.unusable[name] = f"returns the shape {shape}, and a slot needs {SHAPES}"
        else:
            width, topology = (h.size(1), "cnn") if h.dim() == 4 else (h.size(2), "transformer")
            site = SlotSite(name, width, topology)
            self.usable[name] = _Place(site, self.layers, h[0].numel() > width)

    def _is_sideways(self, shape: torch.Size) -> bool:
        """(batch, channels, length), or (batch, height, width, channels)."""
        first, last = (shape[axis] == self.channels for axis in (1, -1))
        if len(shape) == 4:
            return last and not first and shape[2] != shape[3]
        return (first or not last) if isinstance(self.latest, nn.Conv1d) else first and not last

    def refusal(self, problem: str) -> ConfigError:
        return ConfigError(f"{problem}. The usable names are: {', '.join(self.usable) or 'none'}.")


def _is_layer(module: nn.Module) -> bool:
    weights = (each for name, each in module.named_parameters(recurse=False) if "weight" in name)
    return not isinstance(module, nn.Embedding) and any(each.dim() >= 2 for each in weights)


def _survey(host: nn.Module, example: Inputs) -> _Survey:
    survey = _Survey()
    with ExitStack() as hooks, evaluating(host), torch.no_grad(), torch.random.fork_rng(devices=[]):
        for name, module in list(host.named_modules())[1:]:
            hooks.enter_context(module.register_forward_hook(partial(survey.note, name)))
        with users_code("The model fails on the example", "Give its inputs alone, batch first."):
            call(host, with_batch_size(example, PROBE_BATCH))
    return survey


def _check(names: Sequence[str], survey: _Survey, submodules: dict[str, nn.Module]) -> list[str]:
    if not names or len(set(names)) < len(names):
        raise survey.refusal(f"slots must name one submodule or more, each once; got {list(names)}")
    for name in names:
        if name not in submodules or not name:
            raise survey.refusal(f"The model has no submodule {name!r}")
        if name not in survey.usable:
            reason = survey.unusable.get(name, "is never called in a forward pass")
            raise survey.refusal(f"The submodule {name!r} {reason}")
    if len({survey.usable[name].site.topology for name in names}) > 1:
        raise survey.refusal("The slots must all be on feature maps, or all on tokens")
    return [name for name in survey.usable if name in names]


def _pick(survey: _Survey) -> list[str]:
    """The first, the middle and the last of the outermost submodules that are stages of work."""
    places = list(survey.usable.values())
    if not places:
        raise survey.refusal(f"No submodule is called once and returns the shape {SHAPES}")
    ((topology, _),) = Counter(place.site.topology for place in places).most_common(1)
    places = [place for place in places if place.site.topology == topology]
    places = [place for place in places if place.has_extent] or places
    # Neither the raw input nor, after the last layer, the logits.
    places = [place for place in places if 0 < place.layers_before < survey.layers] or places
    for nesting in range(max(place.site.submodule.count(".") for place in places) + 1):
        stages: dict[int, str] = {}
        for place in places:
            # A convolution's stage ends after its activation; a block's, before any final norm.
            is_end = topology == "cnn" or place.layers_before not in stages
            if is_end and place.site.submodule.count(".") <= nesting:
                stages[place.layers_before] = place.site.submodule
        if len(stages) >= len(SLOT_ORDER):
            break
    names = list(stages.values())
    return list(dict.fromkeys([names[0], names[len(names) // 2], names[-1]]))

"""This module stores added modules (seeds) in a model, so PyTorch moves, saves and copies them.

Seeds are kept in the submodule that they sit on. So a slice of the model takes them along, and a
new head or a wrapper loses none.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, cast
from weakref import WeakSet

import torch
from torch import nn

from esper.kasmina.calls import features_of, parameter_names, with_features
from esper.kasmina.hosts.attention import context_of, has_known_masks
from esper.kasmina.seeds.seed import Seed, at_slot
from esper.patches import make_compiler_see_hooks, patch_save_pretrained

NAME = "esper_seeds"  # in a state_dict's keys
_SHORTCUT = "_esper_seeds"  # the attribute by which a site finds its seeds
# These cannot hold seeds, since they run or count their children, or take no new ones.
_CLOSED = (
    *(nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict),
    torch.jit.ScriptModule,
)

# PyTorch reaches a module's children through these methods.
_WALKS = "named_children", "named_modules", "_load_from_state_dict"

ATTACHED: "WeakSet[Seeds]" = WeakSet()  # the containers that are growing now, but not their copies


class Seeds(nn.Module):
    """This stores the modules added at one submodule, and runs them in order on its output."""

    def __init__(self, site: nn.Module, keeper: str) -> None:
        super().__init__()
        self.keeper = keeper  # the path from the site to the module whose child this is
        self.growing_in: tuple[nn.Module, ...] = ()  # a host; in a tuple, so that it is no child
        self.on_training: Callable[[], None] | None = None  # runs before the next training batch
        self.latest_size = 0  # of the site's latest output, which tells the batch's size
        self._in_order: tuple[Seed, ...] = ()  # `torch.compile` watches this, but not `children()`
        self._names = parameter_names(site) if has_known_masks(site) else None  # of its arguments
        self._hooks = (
            site.register_forward_hook(self.on_output, with_kwargs=True),
            site.register_state_dict_pre_hook(_register),
        )
        # Transformers records `hidden_states` in hooks, which must see what the seeds pass on.
        for key, hook in list(site._forward_hooks.items()):
            if str(getattr(hook, "__module__", "")).startswith("transformers."):
                site._forward_hooks.move_to_end(key)  # type: ignore[attr-defined]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "growing_in": (), "on_training": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _prepare_libraries()
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    @property
    def by_number(self) -> dict[int, Seed]:
        """These are the modules added after this layer, keyed by their serial numbers."""
        return {int(name): cast(Seed, seed) for name, seed in self._modules.items()}

    def forward(self, h: Any, *_: Any, **__: Any) -> Any:
        """Return the input unchanged, in case the parent runs all of its children in turn."""
        return h

    def on_output(self, site: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        """Pass the submodule's output through each added module in turn, as a forward hook."""
        if not torch.compiler.is_compiling() and self.on_training:
            (host,) = self.growing_in
            if host.training and (site.training or torch.is_grad_enabled()):
                self.on_training()
        h = at_slot(features_of(output))
        if self.growing_in:
            self.latest_size = h.numel()
        for seed in self._in_order:
            for host in self.growing_in:  # it must learn even if the site is in evaluation mode
                if host.training and not seed.training and torch.is_grad_enabled():
                    seed.train()
            h = features_of(output)
            if seed.attends and self._names is not None:
                given = dict(zip(self._names, args, strict=False)) | kwargs
                output = with_features(
                    output, seed(h, context_of(site, given, seed.layout.causal, seed))
                )
            else:
                output = with_features(output, seed(h))
        return output


def seeds_at(site: nn.Module) -> Seeds | None:
    """Return the container of the modules added after a layer, or None if it has none."""
    return vars(site).get(_SHORTCUT)


def sites_in(host: nn.Module) -> dict[nn.Module, Seeds]:
    """Return a dict from each layer hooked for added modules to the container of those modules."""
    return {site: seeds for site in host.modules() if (seeds := seeds_at(site))}


def numbered_seeds(host: nn.Module) -> list[tuple[int, Seed]]:
    """Return (serial number, module) for each module added to a model, sorted by number."""
    found = (each for seeds in sites_in(host).values() for each in seeds.by_number.items())
    return sorted(found, key=lambda each: each[0])


def open_sites(host: nn.Module, submodules: Iterable[str]) -> list[nn.Module]:
    """Return the named submodules, after hooking each so that added modules run on its output."""
    sites = list(map(host.get_submodule, submodules))
    uses = Counter(module for _, module in host.named_modules(remove_duplicate=False))
    for site in (each for each in sites if seeds_at(each) is None):
        _prepare_libraries()
        unshared = (path for path, module in _keepers(site) if uses[module] == 1)
        vars(site)[_SHORTCUT] = Seeds(site, next(unshared, ""))
    return sites


def put_seeds(site: nn.Module, changes: Mapping[int, Seed | None]) -> None:
    """Add modules after a layer, keyed by serial number, and remove those given as None."""
    seeds = vars(site)[_SHORTCUT]
    merged = sorted({**seeds.by_number, **changes}.items())
    seeds._modules = {str(number): seed for number, seed in merged if seed is not None}
    seeds._in_order = tuple(seeds.children())
    _register(site)
    for walk in _WALKS if isinstance(site, _CLOSED) else ():
        if seeds.keeper and seeds.by_number:  # the user may replace or delete that layer
            vars(site)[walk] = partial(_walk_with_seeds, site, walk)
        else:
            vars(site).pop(walk, None)


def close_if_empty(site: nn.Module) -> None:
    """Remove Esper's hooks from a layer, if no module is added after it and none can be now."""
    if (seeds := seeds_at(site)) and not seeds.by_number and seeds not in ATTACHED:
        for hook in seeds._hooks:
            hook.remove()
        del vars(site)[_SHORTCUT]


def own_modules(host: nn.Module) -> dict[str, nn.Module]:
    """Return a model's `named_modules`, without any that were added during training."""
    grown = {part for seeds in sites_in(host).values() for part in seeds.modules()}
    return {name: module for name, module in host.named_modules() if module not in grown}


def _prepare_libraries() -> None:
    """Keep `torch.compile` from skipping seeds, and `from_pretrained` from dropping them."""
    make_compiler_see_hooks()
    if "transformers.modeling_utils" in sys.modules:
        patch_save_pretrained(_depends_on_seeds)


def _depends_on_seeds(host: nn.Module) -> bool:
    return any(seed.alpha for _, seed in numbered_seeds(host))


def _walk_with_seeds(site: nn.Module, walk: str, *args: Any, **kwargs: Any) -> Any:
    """Call one of a container's methods, after giving its seeds a new keeper if they need one."""
    _register(site)
    return getattr(type(site), walk)(site, *args, **kwargs)


def _register(site: nn.Module, *_: Any) -> None:
    """Register a submodule's added modules as children, so that `state_dict` includes them."""
    if (seeds := seeds_at(site)) is None:
        return
    keepers = dict(_keepers(site))
    if seeds.keeper not in keepers:
        seeds.keeper = next(iter(keepers), "")
    keeper = site.get_submodule(seeds.keeper) if seeds.by_number else None
    if keeper is not None and seeds in keeper._modules.values():
        return
    for _path, module in list(nn.Module.named_modules(site)):
        for name in [name for name, child in module._modules.items() if child is seeds]:
            del module._modules[name]
    if keeper is not None:  # the name says how far below the site it is
        depth = seeds.keeper.count(".") + 1
        keeper.add_module(f"{NAME}_{depth}" if seeds.keeper else NAME, seeds)
        seeds.training = keeper.training


def _keepers(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules, at or below this one, that can store an extra child without running it."""
    if not isinstance(module, _CLOSED):
        yield path, module
    elif not isinstance(module, torch.jit.ScriptModule):
        for name, child in reversed(list(nn.Module.named_children(module))):
            if not isinstance(child, Seeds):
                yield from _keepers(child, f"{path}.{name}".lstrip("."))

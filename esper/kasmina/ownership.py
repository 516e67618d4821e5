"""How any model comes to own its seeds, so that whatever PyTorch does to it reaches them.

Seeds are kept in the submodule that they sit on. So a slice of the model takes them along, and a
new head or a wrapper loses none.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast
from weakref import WeakSet

import torch
from torch import nn

from esper.kasmina.calls import features_of, parameter_names, with_features
from esper.kasmina.seed import Seed
from esper.kasmina.sight import context_of, has_known_masks
from esper.patches import make_compiler_see_hooks

NAME = "esper_seeds"  # in a state_dict's keys
_SHORTCUT = "_esper_seeds"  # a site's way to its seeds, wherever it keeps them
# These run or count their children, or take no new ones.
_CLOSED = (
    *(nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict),
    torch.jit.ScriptModule,
)

ATTACHED: "WeakSet[Seeds]" = WeakSet()  # those that are growing now; a copy of one is not


class Seeds(nn.Module):
    """One site's seeds, by number. A hook on its output runs them, the lowest number first."""

    def __init__(self, site: nn.Module, keeper: str) -> None:
        super().__init__()
        self.keeper = keeper  # the path from the site to the module whose child this is
        self.growing_in: tuple[nn.Module, ...] = ()  # a host; in a tuple, so that it is no child
        self.on_training: Callable[[], None] | None = None  # before that host's next batch
        self.latest_size = 0  # of the site's output while growing, from which a batch is charged
        self._in_order: tuple[Seed, ...] = ()  # `torch.compile` watches this, but not `children()`
        self._names = parameter_names(site) if has_known_masks(site) else None  # of its arguments
        self._hooks = (
            site.register_forward_hook(self.on_output, with_kwargs=True),
            site.register_state_dict_pre_hook(_register),
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "growing_in": (), "on_training": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        make_compiler_see_hooks()
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    @property
    def by_number(self) -> dict[int, Seed]:
        return {int(name): cast(Seed, seed) for name, seed in self.named_children()}

    def forward(self, h: Any, *_: Any, **__: Any) -> Any:
        """For a keeper that runs all its children in turn."""
        return h

    def on_output(self, site: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        if not torch.compiler.is_compiling() and self.on_training:
            (host,) = self.growing_in
            if host.training and (site.training or torch.is_grad_enabled()):
                self.on_training()
        if self.growing_in:
            self.latest_size = features_of(output).numel()
        for seed in self._in_order:
            for host in self.growing_in:  # it must learn even on a body in evaluation mode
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
    return vars(site).get(_SHORTCUT)


def sites_in(host: nn.Module) -> dict[nn.Module, Seeds]:
    return {site: seeds for site in host.modules() if (seeds := seeds_at(site))}


def numbered_seeds(host: nn.Module) -> list[tuple[int, Seed]]:
    found = (each for seeds in sites_in(host).values() for each in seeds.by_number.items())
    return sorted(found, key=lambda each: each[0])


def open_site(host: nn.Module, submodule: str) -> nn.Module:
    site = host.get_submodule(submodule)
    if seeds_at(site) is None:
        make_compiler_see_hooks()
        uses = Counter(module for _, module in host.named_modules(remove_duplicate=False))
        unshared = (path for path, module in _keepers(site) if uses[module] == 1)
        vars(site)[_SHORTCUT] = Seeds(site, next(unshared, ""))
    return site


def put_seeds(site: nn.Module, changes: Mapping[int, Seed | None]) -> None:
    """Put these into an open site, or with None take them out."""
    seeds = vars(site)[_SHORTCUT]
    merged = sorted({**seeds.by_number, **changes}.items())
    seeds._modules = {str(number): seed for number, seed in merged if seed is not None}
    seeds._in_order = tuple(seeds.children())
    _register(site)


def close_if_empty(site: nn.Module) -> None:
    """Leave nothing of Esper's where there is no seed."""
    if (seeds := seeds_at(site)) and not seeds.by_number and seeds not in ATTACHED:
        for hook in seeds._hooks:
            hook.remove()
        del vars(site)[_SHORTCUT]


def own_modules(host: nn.Module) -> dict[str, nn.Module]:
    """`named_modules`, without the seeds'."""
    grown = {part for seeds in sites_in(host).values() for part in seeds.modules()}
    return {name: module for name, module in host.named_modules() if module not in grown}


def _register(site: nn.Module, *_: Any) -> None:
    """Make the seeds, if there are any, a child of their keeper, which may have been replaced."""
    if (seeds := seeds_at(site)) is None:
        return
    keepers = dict(_keepers(site))
    if seeds.keeper not in keepers:
        seeds.keeper = next(iter(keepers), "")
    keeper = site.get_submodule(seeds.keeper) if seeds.by_number else None
    if keeper is not None and seeds in keeper.children():
        return
    for module in list(site.modules()):
        for name in [name for name, child in module.named_children() if child is seeds]:
            del module._modules[name]
    if keeper is not None:  # the name says how far below the site it is
        depth = seeds.keeper.count(".") + 1
        keeper.add_module(f"{NAME}_{depth}" if seeds.keeper else NAME, seeds)
        seeds.training = keeper.training


def _keepers(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Modules that can take one more child unnoticed: this one, or else its last such."""
    if not isinstance(module, _CLOSED):
        yield path, module
    elif not isinstance(module, torch.jit.ScriptModule):
        for name, child in reversed(list(module.named_children())):
            if not isinstance(child, Seeds):
                yield from _keepers(child, f"{path}.{name}".lstrip("."))

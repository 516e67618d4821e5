"""This module has `GrownModel`, which wraps a trained model with the modules added to it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from esper.kasmina.hosts import CNNHost
from esper.kasmina.seeds.ownership import close_if_empty, numbered_seeds, put_seeds, sites_in
from esper.kasmina.seeds.seed import DESCRIPTION_KEY
from esper.kasmina.wrappers import unwrapped

OLD_PREFIX = "host."  # of every key in a `GrownModel`'s state, up to version 0.2.0


def _the_hosts(name: str) -> Any:
    """Return a property that reads the wrapped model's attribute, and ignores assignments."""
    return property(lambda self: getattr(self.host, name), lambda self, value: None)


class GrownModel(nn.Module):
    """This wraps a trained model with its added modules, and behaves like the model itself.

    The host's layers are its own children, so `state_dict` and `named_parameters` give the names
    that the model had before it grew, and the seeds' besides.

    Args:
        host: The model itself, as its own class. It owns the seeds.
    """

    host: nn.Module
    # PyTorch's walks over a model read these directly.
    _modules = _the_hosts("_modules")
    _parameters = _the_hosts("_parameters")
    _buffers = _the_hosts("_buffers")
    _non_persistent_buffers_set = _the_hosts("_non_persistent_buffers_set")
    _state_dict_hooks = _the_hosts("_state_dict_hooks")
    _state_dict_pre_hooks = _the_hosts("_state_dict_pre_hooks")
    _load_state_dict_pre_hooks = _the_hosts("_load_state_dict_pre_hooks")
    _load_state_dict_post_hooks = _the_hosts("_load_state_dict_post_hooks")

    def __init__(self, host: nn.Module) -> None:
        super().__init__()
        self.host = host
        self.training = host.training

    @property
    def grafts(self) -> nn.ModuleList:
        """These are the modules (seeds) that were added to the model during training."""
        return nn.ModuleList(seed for _, seed in numbered_seeds(self.host))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the wrapped model, and return its output."""
        return self.host(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "host" or name.startswith("__"):  # as while it is being copied or unpickled
            raise AttributeError(name)
        return getattr(self.host, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "host" or name in vars(self) or hasattr(type(self), name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.host, name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "host" not in state:  # up to version 0.2.0 it was a child
            state["host"] = state.pop("_modules")["host"]
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def train(self, mode: bool = True) -> Self:
        """Put the wrapper and the wrapped model in training or evaluation mode."""
        self.host.train(mode)
        self.training = mode
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        """Call `fn` on every module of the wrapped model, and then on the wrapper."""
        self.host.apply(fn)
        fn(self)
        return self

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        """Yield the wrapper, and then the wrapped model's modules under their original names."""
        memo = set() if memo is None else memo
        if self not in memo:
            if remove_duplicate:
                memo.add(self)
            yield prefix, self
            yield from self.host.named_modules(memo, prefix, remove_duplicate)

    def get_submodule(self, target: str) -> nn.Module:
        """Return the wrapped model's submodule of that name, or the wrapper for an empty name."""
        return self.host.get_submodule(target) if target else self  # a child may be named `host`

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return the wrapped model's `state_dict`, with no prefix added to its keys."""
        return self.host.state_dict(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        self.host._apply(fn, *args, **kwargs)
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        rename_old_keys(self, state, prefix)
        self.host._load_from_state_dict(state, prefix, *args)


def bare_host(model: nn.Module) -> nn.Module:
    """Return the user's own module, from inside any `GrownModel` or PyTorch wrapper."""
    model = unwrapped(model)
    return bare_host(model.host) if isinstance(model, GrownModel) else model


def as_grown(model: nn.Module) -> GrownModel:
    """Remove added modules that have no effect, and return the model wrapped, in eval mode."""
    drop_unused_seeds(host := bare_host(model))
    if isinstance(host, CNNHost):  # it trains with its channels last, which safetensors refuses
        host.to(memory_format=torch.contiguous_format)
    return GrownModel(host).eval()


def drop_unused_seeds(host: nn.Module) -> None:
    """Remove every added module whose blend weight (alpha) is 0, and so has no effect."""
    for site, seeds in sites_in(host).items():
        put_seeds(site, {n: None for n, seed in seeds.by_number.items() if not seed.alpha})
        close_if_empty(site)


def likeliest_prefix(host: nn.Module, state: Mapping[str, Any], prefixes: Iterable[str]) -> str:
    """Return the key prefix under which a `state_dict` has the most of the model's own keys.

    A key alone does not tell, since the model may have a child named `host` or `module` itself.
    """
    own = host.state_dict(keep_vars=True)
    return max(prefixes, key=lambda prefix: sum(prefix + key in state for key in own))


def rename_old_keys(model: GrownModel, state: dict[str, Any], prefix: str) -> None:
    """Rename, in place, the keys of a `state_dict` from before version 0.3.0 to today's names."""
    old = prefix + OLD_PREFIX
    if likeliest_prefix(model.host, state, (prefix, old)) == old:
        moved = {key: state.pop(key) for key in list(state) if key.startswith(old)}
        _rename_first_format(model, state, prefix)
        state |= {prefix + key.removeprefix(old): value for key, value in moved.items()}


def _rename_first_format(model: GrownModel, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Rename, in place, the added modules' keys in a `state_dict` of Esper's oldest format.

    Pickles of version 0.2.0 name this function.
    """
    if not any(key.startswith(f"{prefix}grafts.") for key in state):
        return
    names = {module: name for name, module in model.named_modules()}
    for number, seed in enumerate(model.grafts):
        old, new = f"{prefix}grafts.{number}.", f"{prefix}{names[seed]}."
        state[new + DESCRIPTION_KEY] = seed.get_extra_state()
        for key in [key for key in state if key.startswith(old)]:
            part, _dot, rest = key.removeprefix(old).partition(".")
            state[f"{new}{'body' if part == 'seed' else part}.{rest}"] = state.pop(key)

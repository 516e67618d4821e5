"""From a `state_dict` back to a grown model."""

import re
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from esper.errors import ConfigError
from esper.kasmina.grown import OLD_PREFIX, GrownModel, bare_host, likeliest_prefix, rename_old_keys
from esper.kasmina.matching import match_host
from esper.kasmina.ownership import NAME, close_if_empty, open_site, put_seeds, seeds_at, sites_in
from esper.kasmina.seed import DESCRIPTION_KEY, Seed, read_description
from esper.seeding import seeded

_SEED_KEY = re.compile(
    rf"(?P<seed>(?P<keeper>(?:.+?\.)??){NAME}(?:_(?P<depth>\d+))?\.(?P<number>\d+)\.)(?P<part>.+)"
)
# What compiling, DistributedDataParallel and an old GrownModel may have put before each key.
_WRAPPERS = "_orig_mod.", "module.", "_orig_mod.", OLD_PREFIX
_PREFIXES = sorted(map("".join, product(*(("", each) for each in _WRAPPERS))), key=len)


def load_state_dict(model: nn.Module, state_dict: Mapping[str, Any], strict: bool = True) -> None:
    """Give `model` the seeds that `state_dict` describes, and then all of its weights.

    Args:
        model: Of the kind that was grown. It changes in place.
        state_dict: Of a grown or a growing model, bare or in a `GrownModel`, a compiled
            model or `DistributedDataParallel`.
        strict: If true, the model loses any other seeds. If false, it keeps those on other
            submodules, and the host's own keys may be missing or left over, as in PyTorch.

    Raises:
        ConfigError: The state is of another kind of model. The model is then as it was.
    """
    if not isinstance(model, nn.Module) or not isinstance(state_dict, Mapping):
        raise ConfigError("load_state_dict takes a torch.nn.Module, and then a state_dict.")
    model = bare_host(model)
    state_dict = _with_own_keys(model, state_dict)
    _rebuild_seeds(model, _own_state(model), state_dict, strict)
    if unexpected := model.load_state_dict(state_dict, strict=False).unexpected_keys * strict:
        raise _misfit(f"the model has no {unexpected[0]}")


def accept_any_seeds(host: nn.Module, accepts: bool = True) -> None:
    """Whether the host's own `load_state_dict` first rebuilds the seeds that a state describes."""
    hooks = host._load_state_dict_pre_hooks
    for key in [key for key, each in hooks.items() if getattr(each, "hook", None) is _take_seeds]:
        del hooks[key]
    if accepts:
        host.register_load_state_dict_pre_hook(_take_seeds)


def is_seed_key(key: str) -> bool:
    return bool(_SEED_KEY.match(key))


def seeds_entries(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state_dict.items() if is_seed_key(key)}


def drop_seeds(host: nn.Module, first: int) -> None:
    """Those from that number on."""
    for name, module in list(host.named_modules()):
        if seeds_at(module):
            replace_seeds(host, name, {}, first)


def _take_seeds(host: nn.Module, whole: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """A state that has all of the host's weights also says which seeds it does not have."""
    state = {key.removeprefix(prefix): v for key, v in whole.items() if key.startswith(prefix)}
    is_complete = not _lacking(_own_state(host), state)
    _rebuild_seeds(host, {}, seeds_entries(state), strict=is_complete)


def _with_own_keys(model: nn.Module, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state without the prefixes of wrappers, or of grown models within the model."""
    prefix = likeliest_prefix(model, state_dict, _PREFIXES)
    state = OrderedDict((key.removeprefix(prefix), value) for key, value in state_dict.items())
    if not prefix:  # PyTorch notes each layer's version there
        vars(state)["_metadata"] = getattr(state_dict, "_metadata", None)
    for name, module in model.named_modules():
        if isinstance(module, GrownModel):
            rename_old_keys(module, state, f"{name}.")
    return state


def _own_state(model: nn.Module) -> dict[str, Any]:
    return {k: v for k, v in model.state_dict(keep_vars=True).items() if not is_seed_key(k)}


def _rebuild_seeds(
    model: nn.Module, own: Mapping[str, Any], state_dict: Mapping[str, Any], strict: bool
) -> None:
    wanted: dict[tuple[str, str], dict[int, Seed]] = {}  # by site and keeper, then by number
    grown: dict[str, Any] = {}
    for found in filter(None, map(_SEED_KEY.match, state_dict)):
        if found["part"] == DESCRIPTION_KEY:
            site, keeper = _place(model, found)
            seed = new_seed(read_description(state_dict[found.string]))
            seed.site = replace(seed.site, submodule=site)
            for name, _ in islice(seed.named_parameters(), 1):  # in the precision that was saved
                seed.to(state_dict.get(found["seed"] + name, torch.empty(0)).dtype)
            wanted.setdefault((site, keeper), {})[int(found["number"])] = seed
            grown |= {found["seed"] + key: value for key, value in seed.state_dict().items()}
    _check_keys(own, grown, state_dict, strict)

    mentioned = {model.get_submodule(site) for site, _ in wanted}
    for name, module in list(model.named_modules()) if strict else ():
        if seeds_at(module) and module not in mentioned:
            replace_seeds(model, name, {})
    for (site, keeper), seeds in wanted.items():
        replace_seeds(model, site, seeds, keeper=keeper)


def replace_seeds(
    host: nn.Module,
    submodule: str,
    wanted: Mapping[int, Seed],
    first: int = 0,
    keeper: str | None = None,
) -> dict[int, Seed]:
    """Make these the site's seeds from number `first` on, and return them as it holds them.

    Where it has one of the same build, that stays, since an optimizer may hold its weights.
    """
    seeds = sites_in(site := open_site(host, submodule))[site]
    seeds.keeper = seeds.keeper if keeper is None else keeper
    present, placed = seeds.by_number, {}
    for number, seed in wanted.items():
        same = number in present and present[number].is_built_like(seed)
        placed[number] = present[number] if same else match_host(seed, host)
    put_seeds(site, {number: None for number in present if number >= first} | placed)
    close_if_empty(site)
    return placed


def new_seed(about: dict[str, Any]) -> Seed:
    with seeded(0):  # loading must not move the user's random stream
        return Seed.described(about)


def _place(model: nn.Module, key: re.Match[str]) -> tuple[str, str]:
    """The site that a seed's key names, and the path from there to its keeper."""
    path = key["keeper"].split(".")[:-1]
    try:
        model.get_submodule(".".join(path))
    except AttributeError as error:
        raise _misfit(str(error)) from None
    cut = len(path) - int(key["depth"] or 0)
    if cut < 0:
        raise _misfit(f"{key.string} is a seed of a module around this one")
    return ".".join(path[:cut]), ".".join(path[cut:])


def _check_keys(
    own: Mapping[str, Any], grown: Mapping[str, Any], state: Mapping[str, Any], strict: bool
) -> None:
    """PyTorch's own check comes only after it has overwritten whatever fits."""
    expected = {**own, **grown}
    if lacking := _lacking(expected if strict else grown, state):
        raise _misfit(f"it lacks {lacking[0]}")
    for key, value in state.items():
        if key not in expected and (strict or is_seed_key(key)):
            raise _misfit(f"the model has no {key}")
        needed = expected.get(key)
        if not isinstance(needed, Tensor) or is_lazy(needed) or key.endswith(DESCRIPTION_KEY):
            continue
        if needed.shape != value.shape:
            raise _misfit(f"its {key} is {tuple(value.shape)}, and not {tuple(needed.shape)}")


def _lacking(expected: Mapping[str, Any], state: Mapping[str, Any]) -> list[str]:
    given = {id(expected[key]) for key in state if key in expected}  # tied weights are saved once
    return [key for key, value in expected.items() if id(value) not in given]


def _misfit(cause: str) -> ConfigError:
    return ConfigError(f"The state is of another kind of model: {cause}.")

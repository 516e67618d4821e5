"""This module saves and loads models, rebuilding the modules that were added in training."""

import re
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice, product, takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from esper.errors import ConfigError
from esper.kasmina.copies import copy_of
from esper.kasmina.hosts import CNNHost
from esper.kasmina.saving.grown import (
    OLD_PREFIX,
    GrownModel,
    bare_host,
    likeliest_prefix,
    rename_old_keys,
)
from esper.kasmina.seeds.ownership import (
    NAME,
    close_if_empty,
    open_sites,
    own_modules,
    put_seeds,
    seeds_at,
    sites_in,
)
from esper.kasmina.seeds.seed import DESCRIPTION_KEY, Seed, read_description
from esper.leyline.stages import SeedStage
from esper.seeding import seeded
from esper.tensor_files import load_tensors, save_tensors

_SEED_KEY = re.compile(
    rf"(?P<seed>(?P<keeper>(?:.+?\.)??){NAME}(?:_(?P<depth>\d+))?\.(?P<number>\d+)\.)(?P<part>.+)"
)
# What compiling, DistributedDataParallel and an old GrownModel may have put before each key.
_WRAPPERS = "_orig_mod.", "module.", "_orig_mod.", OLD_PREFIX
_PREFIXES = sorted(map("".join, product(*(("", each) for each in _WRAPPERS))), key=len)
_PRECISIONS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
GROWN_FORMAT = 3  # in 1 and 2, the host's keys begin with `host.`


def load_state_dict(model: nn.Module, state_dict: Mapping[str, Any], strict: bool = True) -> None:
    """Load a `state_dict` into `model`, first rebuilding any modules that were added in training.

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
    """Install or remove a hook that makes a model's `load_state_dict` rebuild added modules."""
    hooks = host._load_state_dict_pre_hooks
    for key in [key for key, each in hooks.items() if getattr(each, "hook", None) is _take_seeds]:
        del hooks[key]
    if accepts:
        host.register_load_state_dict_pre_hook(_take_seeds)


def is_seed_key(key: str) -> bool:
    """Tell whether a `state_dict` key belongs to a module that was added during training."""
    return bool(_SEED_KEY.match(key))


def seeds_entries(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `state_dict` entries of the modules that were added during training."""
    return {key: value for key, value in state_dict.items() if is_seed_key(key)}


def drop_seeds(host: nn.Module, first: int) -> None:
    """Remove the modules added to a model in training, from serial number `first` onwards."""
    for name, module in list(host.named_modules()):
        if seeds_at(module):
            replace_seeds(host, name, {}, first)


def _take_seeds(host: nn.Module, whole: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """Rebuild the added modules that a `state_dict` describes, just before PyTorch loads it.

    A complete state also removes all other seeds.
    """
    state = {key.removeprefix(prefix): v for key, v in whole.items() if key.startswith(prefix)}
    is_complete = not _lacking(_own_state(host), state)
    _rebuild_seeds(host, {}, seeds_entries(state), strict=is_complete)


def _with_own_keys(model: nn.Module, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Return a `state_dict` without the key prefixes, such as `module.`, that wrappers add."""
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
    """Replace the modules added after one layer with `wanted`, and return those now in place.

    An existing seed of the same build stays, since an optimizer may hold its weights.
    """
    seeds = sites_in(site := open_sites(host, [submodule])[0])[site]
    seeds.keeper = seeds.keeper if keeper is None else keeper
    present, placed = seeds.by_number, {}
    for number, seed in wanted.items():
        same = number in present and present[number].is_built_like(seed)
        placed[number] = present[number] if same else match_host(seed, host)
    put_seeds(site, {number: None for number in present if number >= first} | placed)
    close_if_empty(site)
    return placed


def new_seed(about: dict[str, Any]) -> Seed:
    """Build an added module from its saved description, leaving the global random state alone."""
    with seeded(0):  # loading must not move the user's random stream
        return Seed.described(about)


def _place(model: nn.Module, key: re.Match[str]) -> tuple[str, str]:
    """Return the paths of the layer that a saved module follows, and of the child storing it."""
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
    """Raise `ConfigError` if a `state_dict`'s keys or shapes do not fit the model."""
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


@torch.inference_mode(False)  # weights that were made during a validation could never learn
def match_host(seed: Seed, host: nn.Module) -> Seed:
    """Convert an added module in place to the model's device, dtype, mode and memory format.

    It is never cast to float16, in which an optimizer's statistics underflow.
    """
    weight = _nearest_weight(bare_host(host), seed.site.submodule)
    is_usable = weight.dtype in _PRECISIONS[1:]
    seed.to(weight.device, weight.dtype if is_usable else None).train(host.training)
    if isinstance(host, CNNHost):  # other hosts may rely on `view`, which needs the usual layout
        host.adapt(seed)
    return seed


def _nearest_weight(host: nn.Module, submodule: str) -> Tensor:
    """Return a submodule's last weight or, if it has none, the last one before it."""
    modules, site = own_modules(host).values(), host.get_submodule(submodule)
    so_far = [*takewhile(lambda each: each is not site, modules), *own_modules(site).values()]
    weights = [each for module in so_far for each in module.parameters(recurse=False)]
    # Norms are often kept in float32 among layers of less.
    weights = [each for each in weights if is_lazy(each) or each.dim() > 1]
    weights = [each for each in weights if each.dtype in _PRECISIONS]
    return weights[-1] if weights else next(host.parameters())


def save_grown(model: GrownModel, path: Path) -> None:
    """Write the `state_dict` of a model, with the modules added to it in training, to a file."""
    save_tensors({"format": GROWN_FORMAT, "weights": model.state_dict()}, path)


def load_grown(path: Path, host: nn.Module) -> GrownModel:
    """Return a copy of the model `host`, with the added modules and weights from a saved file."""
    if not path.is_file():
        raise ConfigError(f"There is no file {path}.")
    saved, model = load_tensors(path, GROWN_FORMAT), GrownModel(copy_of(bare_host(host)))
    if "weights" not in saved:
        raise ConfigError(f"{path} holds no grown model. Name a file that `save` wrote.")
    try:
        if saved["format"] == 1:
            _load_first_format(model, saved)
        else:
            load_state_dict(model, saved["weights"])
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    return model


def _load_first_format(model: GrownModel, saved: dict[str, Any]) -> None:
    """Load added modules and weights into a model from a file in Esper's oldest format."""
    by_site: dict[str, dict[int, Seed]] = {}
    for number, about in enumerate(saved["grafts"]):
        seed = new_seed({**about, "stage": SeedStage.FOSSILIZED.name})
        by_site.setdefault(seed.site.submodule, {})[number] = seed
    try:
        for submodule, seeds in by_site.items():
            replace_seeds(model.host, submodule, seeds)
        model.load_state_dict(saved["weights"])
    except (AttributeError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise ConfigError(f"It was grown from another kind of model: {cause}") from None

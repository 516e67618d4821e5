"""This module keeps a weight-averaged (EMA) copy's layers in step with a model that grows."""

from copy import deepcopy

from torch import nn

from esper.errors import ConfigError
from esper.kasmina.saving.grown import bare_host
from esper.kasmina.saving.loading import replace_seeds
from esper.kasmina.seeds.ownership import seeds_at
from esper.kasmina.seeds.seed import Seed


def match_seeds(copy: nn.Module, model: nn.Module) -> None:
    """Add and remove modules in a copy of a model, so that its tensors pair up with the model's.

    Call it before each update of a running average of your own. A seed that the copy already has
    keeps its weights, and takes the model's alpha.

    Args:
        copy: It changes in place.
        model: The growing model.
    """
    copy, model = bare_host(copy), bare_host(model)
    for name, site in list(model.named_modules()):
        if (seeds := seeds_at(site)) is None:
            continue
        try:
            held = seeds_at(copy.get_submodule(name))
        except AttributeError:
            raise ConfigError(f"This is no copy of the model: it has no {name}.") from None
        wanted, present = seeds.by_number, held.by_number if held else {}
        if _blend_states(wanted) == _blend_states(present):
            continue
        placed = replace_seeds(copy, name, deepcopy(wanted), keeper=seeds.keeper)
        for number, seed in placed.items():
            if number in present and present[number].blueprint == seed.blueprint:
                # Only the body keeps its average, since the seed may have a new gate.
                seed.body.load_state_dict(present[number].body.state_dict())
            seed.set(wanted[number].style, wanted[number].alpha, wanted[number].stage)


def _blend_states(seeds: dict[int, Seed]) -> dict[int, tuple[object, ...]]:
    return {n: (seed.blueprint, seed.style, seed.alpha, seed.stage) for n, seed in seeds.items()}

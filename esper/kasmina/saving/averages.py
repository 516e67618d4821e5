"""This module keeps a weight-averaged (EMA) copy's layers in step with a model that grows."""

from copy import deepcopy

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from esper.errors import ConfigError
from esper.kasmina.saving.grown import bare_host
from esper.kasmina.saving.loading import replace_seeds
from esper.kasmina.seeds.ownership import numbered_seeds, seeds_at
from esper.kasmina.seeds.seed import Seed

_UPDATES = "_updates_averaged"  # an attribute of a seed that an average has gained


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
            vars(seed)[_UPDATES] = (
                getattr(present[number], _UPDATES, None) if number in present else 0
            )
            seed.set(wanted[number].style, wanted[number].alpha, wanted[number].stage)


@torch.no_grad()
def prepare_average(average: AveragedModel, model: nn.Module) -> None:
    """Give an `AveragedModel` the model's seeds, and weight each by the updates that it has seen.

    An equal-weight update would count a new seed's first weights for every earlier update. So a
    seed's average is first moved to where that update takes it to its own mean.
    """
    match_seeds(average.module, model)
    function = average.multi_avg_fn or average.avg_fn
    if function is not None and getattr(function, "__name__", "") != "swa_update":
        return
    seeds, total = dict(numbered_seeds(model)), int(average.n_averaged)
    for number, seed in numbered_seeds(average.module):
        if number not in seeds or (own := getattr(seed, _UPDATES, None)) is None:
            continue
        kept = own / (own + 1) * (total + 1) / total if total else 0
        for mean, weight in zip(seed.parameters(), seeds[number].parameters(), strict=True):
            mean.lerp_(weight.to(mean), 1 - kept)
        vars(seed)[_UPDATES] = own + 1


def _blend_states(seeds: dict[int, Seed]) -> dict[int, tuple[object, ...]]:
    return {n: (seed.blueprint, seed.style, seed.alpha, seed.stage) for n, seed in seeds.items()}

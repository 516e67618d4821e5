"""Keeps a running average of a model in step with the seeds that come and go."""

from copy import deepcopy
from functools import cache, wraps

from torch import nn
from torch.optim.swa_utils import AveragedModel

from esper.errors import ConfigError
from esper.kasmina.grown import bare_host
from esper.kasmina.loading import replace_seeds
from esper.kasmina.ownership import seeds_at, sites_in
from esper.kasmina.seed import Seed


def match_seeds(copy: nn.Module, model: nn.Module) -> None:
    """Give a copy of a model the seeds that the model has now, so that their tensors pair up.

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
        if _looks(wanted) == _looks(present):
            continue
        placed = replace_seeds(copy, name, deepcopy(wanted), keeper=seeds.keeper)
        for number, seed in placed.items():
            if number in present and present[number].blueprint == seed.blueprint:
                seed.body.load_state_dict(
                    present[number].body.state_dict()
                )  # it may have a new gate
            seed.set(wanted[number].style, wanted[number].alpha, wanted[number].stage)


@cache
def teach_averaged_model() -> None:
    """It pairs parameters by position, and has no hook."""
    update = AveragedModel.update_parameters

    @wraps(update)
    def update_with_seeds(average: AveragedModel, model: nn.Module) -> None:
        if sites_in(model):
            match_seeds(average.module, model)
        update(average, model)

    AveragedModel.update_parameters = update_with_seeds  # type: ignore[assignment]


def _looks(seeds: dict[int, Seed]) -> dict[int, tuple[object, ...]]:
    return {n: (seed.blueprint, seed.style, seed.alpha, seed.stage) for n, seed in seeds.items()}

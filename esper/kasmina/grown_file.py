"""A grown model on disk: its `state_dict`. The host's code is the user's."""

from pathlib import Path
from typing import Any

from torch import nn

from esper.errors import ConfigError
from esper.kasmina.copies import copy_of
from esper.kasmina.grown import GrownModel, bare_host
from esper.kasmina.loading import load_state_dict, new_seed, replace_seeds
from esper.kasmina.seed import Seed
from esper.leyline.stages import SeedStage
from esper.tensor_files import load_tensors, save_tensors

GROWN_FORMAT = 3  # in 1 and 2, the host's keys begin with `host.`


def save_grown(model: GrownModel, path: Path) -> None:
    save_tensors({"format": GROWN_FORMAT, "weights": model.state_dict()}, path)


def load_grown(path: Path, host: nn.Module) -> GrownModel:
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
    """It describes the seeds apart from their weights, and has no stages."""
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

"""`esper.GrowthResult` and `esper.restore`: a grown model, and its ways to and from disk."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from esper.errors import ConfigError, EsperError
from esper.files import cannot_write, full_path, write_atomically
from esper.kasmina.calls import Inputs, map_tensors
from esper.kasmina.export import exported
from esper.kasmina.grown import GrownModel
from esper.kasmina.model import MorphogeneticModel, check_host
from esper.leyline.growth import StepRecord, step_record
from esper.simic.gardener import Gardener
from esper.simic.grown_file import load_grown, save_grown


@dataclass(frozen=True)
class GrowthResult:
    model: GrownModel = field(repr=False)
    history: list[StepRecord] = field(repr=False)
    slots: dict[str, str]  # each slot's submodule
    _example: Inputs = field(repr=False)

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write a `torch.export` program, with a free batch size, that runs without Esper."""
        device = next(self.model.parameters()).device
        try:
            program = exported(self.model, map_tensors(lambda each: each.to(device), self._example))
        except Exception as error:  # anything, since the model's code is the user's
            cause = str(error).strip().partition("\n")[0]
            raise EsperError(
                f"torch.export cannot trace this model ({cause}). `save` still works."
            ) from error
        write_atomically(target := _writable(path), program)
        return target

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the weights and the seeds' places, for `restore`."""
        save_grown(self.model, target := _writable(path))
        return target


def restore(path: str | os.PathLike[str], model: nn.Module) -> GrownModel:
    """A saved grown model, on a copy of `model`, which is of the kind that it was grown from."""
    check_host(model)
    if isinstance(model, GrownModel):
        raise ConfigError("restore needs the model as it was before it grew, such as a new one.")
    return load_grown(full_path(path), model)


def growth_result(gardener: Gardener, model: MorphogeneticModel, example: Inputs) -> GrowthResult:
    """`model` is the gardener's, or a copy of it, and is used up."""
    if isinstance(example, Mapping):  # the export is for predicting, where there are no labels
        example = {name: value for name, value in example.items() if name != "labels"}
    history = list(map(step_record, gardener.steps, gardener.states[1:]))
    submodules = {slot: site.submodule for slot, site in model.sites.items()}
    return GrowthResult(model.harvest().eval(), history, submodules, example)


def _writable(path: str | os.PathLike[str]) -> Path:
    target = full_path(path)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise cannot_write(target, error) from None
    return target

"""Defines `GrowthResult`, which saves and exports a grown model, and `restore`, which opens it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from torch import nn

from esper.errors import ConfigError, EsperError
from esper.evaluation.verdict import Comparison
from esper.files import cannot_write, full_path, write_atomically
from esper.kasmina.calls import Inputs, map_tensors
from esper.kasmina.model import check_host
from esper.kasmina.saving.export import exported, exported_to_onnx
from esper.kasmina.saving.grown import GrownModel, as_grown
from esper.kasmina.saving.loading import load_grown, save_grown
from esper.kasmina.subnetwork.compacting import compacted
from esper.kasmina.subnetwork.parts import Size
from esper.leyline.measures import Measure
from esper.leyline.reports import Metrics
from esper.leyline.traces import StepRecord, step_record
from esper.nissa.figures import to_png
from esper.nissa.growth import growth_html
from esper.nissa.timeline import Timeline, draw_timeline, timeline_from
from esper.tasks.losses import Loss
from esper.tolaria.controller import GrowthController

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class GrowthResult:
    """Gives access to a grown model and its training history, to save, export or plot them.

    Attributes:
        model: The grown model, in evaluation mode. It has the whole architecture that you gave, in
            which parts that stayed dormant have zero outgoing weights.
        history: A record of each step.
        slots: The name of each slot's submodule.
        comparison: The verdict, if `grow` was given `compare`.
        best_step: The step of `history` whose weights `model` has; None if it has those that it
            began with, since no step did better.
        test: The `loss`, `quality` and `metric` on `test_loader`, if `grow` was given one.
        loss: The loss that `grow` trained with. If yours has weights, this is a trained copy.
    """

    model: GrownModel = field(repr=False)
    history: list[StepRecord] = field(repr=False)
    slots: dict[str, str]
    _example: Inputs = field(repr=False)
    _dtype: torch.dtype = field(repr=False)  # the model's dtype when the example was taken
    _timeline: Timeline = field(repr=False)
    comparison: Comparison | None = None
    best_step: int | None = None
    test: Metrics | None = None
    loss: Loss | None = field(default=None, repr=False)
    _sizes: tuple[Size, ...] = field(default=(), repr=False)  # those that the run could have had

    @property
    def best(self) -> GrownModel:
        """Return the model that the verdict says to keep, or without a verdict the grown one."""
        if self.comparison is None or self.comparison.keep == "grown":
            return self.model
        return cast(GrownModel, self.comparison.ungrown.model)

    def compact(self) -> nn.Module:
        """Return a copy of the model without its dormant blocks and channels.

        Returns:
            An ordinary model of your own class, with the same outputs. Unless it has a seed, it
            holds nothing of Esper's. Store it by pickling: your constructor builds other shapes.
        """
        return compacted(self.model.host, self._sizes)

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Export the compact model as an ONNX or `torch.export` file that runs without Esper.

        Args:
            path: Such as `grown.onnx` for ONNX, or `grown.pt2` for a `torch.export` program.

        Returns:
            Its absolute path.
        """
        now = next(self.model.parameters()).dtype  # its owner may have cast it since
        example = map_tensors(lambda x: x.to(now) if x.dtype is self._dtype else x, self._example)
        is_onnx = Path(path).suffix.lower() == ".onnx"
        model = self.compact() if self._sizes else self.model
        try:
            program = (exported_to_onnx if is_onnx else exported)(model, example)
        except EsperError:
            raise
        except Exception as error:  # anything, since the model's code is the user's
            cause = str(error).strip().partition("\n")[0]
            tool = "torch.onnx" if is_onnx else "torch.export"
            raise EsperError(
                f"{tool} cannot trace this model ({cause}). `save` still works."
            ) from error
        write_atomically(target := _writable(path), program)
        return target

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Save the weights and a description of the added modules, for `restore` to load.

        Args:
            path: The file to write.

        Returns:
            Its absolute path.
        """
        save_grown(self.model, target := _writable(path))
        return target

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Plot when parts woke and modules were added, above the validation curves.

        Args:
            path: A file to write it to as well, such as `episode.png`, `.svg` or `.pdf`.

        Returns:
            A matplotlib figure, which a notebook shows.
        """
        if not self.history:
            raise EsperError("There is nothing to draw until a step is over.")
        figure = draw_timeline(self._timeline, "")
        # A notebook knows matplotlib's figures only once pyplot has been used.
        vars(figure)["_repr_png_"] = partial(to_png, figure)
        if path is not None:
            kind, picture = Path(path).suffix[1:].lower(), BytesIO()
            if kind not in figure.canvas.get_supported_filetypes():
                raise ConfigError(f"A picture's name must end in .png, .svg or .pdf; got {path}.")
            figure.savefig(picture, format=kind)
            write_atomically(_writable(path), picture.getvalue())
        return figure

    def _repr_html_(self) -> str:
        return growth_html(self.history, self.best_step, self._timeline, str(self.comparison or ""))


def restore(path: str | os.PathLike[str], model: nn.Module) -> GrownModel:
    """Return a copy of `model` with the added modules and weights loaded from a saved file.

    Args:
        path: The file that was saved.
        model: A model of the architecture that it was grown from. It is left unchanged.

    Returns:
        A copy of `model`, with the saved seeds and weights. It is in the mode that `model` is
        in, so call `eval()` before you predict.
    """
    check_host(model)
    return load_grown(full_path(path), model)


def growth_result(
    controller: GrowthController,
    model: nn.Module,
    example: Inputs,
    measure: Measure,
    dtype: torch.dtype | None = None,
    metric: str = "",
) -> GrowthResult:
    """Return the user-facing result that bundles a trained model with its training history."""
    if isinstance(example, Mapping):  # the export is for predicting, where there are no labels
        example = {name: value for name, value in example.items() if name != "labels"}
    history = list(map(step_record, controller.steps, controller.states[1:]))
    submodules = {slot: site.submodule for slot, site in controller.model.sites.items()}
    dtype = dtype or next(model.parameters()).dtype
    timeline = timeline_from(controller.states, (), measure, metric)
    last = len(history) - 1 if history else None
    parts = as_grown(model), history, submodules, example, dtype, timeline
    return GrowthResult(*parts, best_step=last, _sizes=controller.model.sizes)


def _writable(path: str | os.PathLike[str]) -> Path:
    target = full_path(path)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise cannot_write(target, error) from None
    return target

"""A grown model on disk: its weights, and what to graft where. The host's code is the user's."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from esper.errors import ConfigError
from esper.kasmina.blending import SampleGate
from esper.kasmina.grown import Graft, GrownModel
from esper.kasmina.model import copy_of, match_host, seeded
from esper.kasmina.registry import BlueprintRegistry
from esper.kasmina.sites import SlotSite
from esper.leyline.actions import BlendStyle
from esper.simic.tensor_files import load_tensors, save_tensors

GROWN_FORMAT = 1


def save_grown(model: GrownModel, path: Path) -> None:
    grafts = [
        {"site": asdict(g.site), "blueprint": g.blueprint, "style": g.style.value, "alpha": g.alpha}
        for g in model.grafts
    ]
    save_tensors({"format": GROWN_FORMAT, "grafts": grafts, "weights": model.state_dict()}, path)


def load_grown(path: Path, host: nn.Module) -> GrownModel:
    if not path.is_file():
        raise ConfigError(f"There is no file {path}.")
    saved, model = load_tensors(path, GROWN_FORMAT), GrownModel(copy_of(host))
    if "grafts" not in saved:
        raise ConfigError(f"{path} holds no grown model. Name a file that `save` wrote.")
    try:
        for about in saved["grafts"]:
            model.add(graft := _blank_graft(about, path))
            match_host(graft, model.host)
        model.load_state_dict(saved["weights"])
    except (AttributeError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise ConfigError(f"{path} was grown from another kind of model: {cause}") from None
    return model


def _blank_graft(about: dict[str, Any], path: Path) -> Graft:
    site, name, style = SlotSite(**about["site"]), about["blueprint"], BlendStyle(about["style"])
    blueprints = BlueprintRegistry.blueprints(site.topology)
    if name not in blueprints:
        raise ConfigError(f"{path} needs the blueprint {name!r}. Register it.")
    with seeded(0):
        gate = SampleGate(site.width) if style is BlendStyle.GATED_GATE else None
        return Graft(site, name, style, about["alpha"], blueprints[name](site.width), gate)

"""`resume=`: going on with a run, or with every job of a sweep that has not finished."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import esper
from esper.cli.finishing import finish_sweep
from esper.cli.flags import Request
from esper.cli.jobs import Invocation, is_for_launcher
from esper.cli.layers import layered_values, stored_values, typed_values
from esper.cli.plugins import load_plugins
from esper.cli.trust import named_targets
from esper.config import TrainingConfig, flattened
from esper.config.composer import plain
from esper.config.spellings import KEY_OF_FIELD, as_fields
from esper.errors import ConfigError
from esper.files import full_path
from esper.provenance import launched_by
from esper.run_folder import read_result
from esper.sweep_plan import holds_sweep

# Each of these speaks for every key.
_WHOLE_CONFIGS = ("preset=", "experiment=", "config_json=", "config_file=")


def resume_from_command(request: Request, invocation: Invocation) -> None:
    composed = plain(request.compose())
    load_plugins(composed["plugins"])
    folder = full_path(composed["resume"])
    launcher = [*filter(is_for_launcher, request.overrides)]
    for each in [*request.flags, *request.overrides]:
        is_hydras = each in request.flags or each.lstrip("+").startswith(("hydra", "sweeper="))
        if is_hydras and not (each in launcher and holds_sweep(folder)):
            raise ConfigError(f"resume goes on in the run's own folder, and takes no {each}.")
    asked, changes = _what_is_asked(request, composed)
    invocation = replace(
        invocation,
        plugins=f"{invocation.plugins or ''},{composed['plugins'] or ''}",
        trust=[*invocation.trust, *named_targets(composed)],
    )
    if holds_sweep(folder):
        flags = replace(request, name="config").flags_for_hydra()
        finish_sweep(
            folder, partial(_refuse_changes, asked), changes, invocation, [*launcher, *flags]
        )
        return
    _refuse_changes(asked, read_result(folder)[0], folder)
    with launched_by(invocation.words):
        esper.resume(folder, **changes, trust=invocation.trust)


def _what_is_asked(
    request: Request, composed: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields that must agree with the run's, and any `rounds` and `hardware`."""
    overrides = request.overrides
    typed = typed_values(composed, overrides)
    del typed["resume"]
    changes: dict[str, Any] = {k: typed.pop(k) for k in ("rounds", "hardware") if k in typed}
    if request.name == "config" and not any(each.startswith(_WHOLE_CONFIGS) for each in overrides):
        return as_fields(typed), changes
    asked = layered_values(composed, overrides)
    del asked["required_plugins"]  # a run fills them in
    from_json = stored_values(composed["config_json"]) if composed["config_json"] else {}
    for key, name in (("rounds", "n_episodes"), ("hardware", "hardware")):
        if name in from_json:
            changes[key] = asked[name]
    return asked, changes


def _refuse_changes(asked: dict[str, Any], config: TrainingConfig, run_dir: Path) -> None:
    saved = flattened(config.to_dict())
    built_in = {f"{part.prefix}_target_": part.built_in for part in config.parts}
    for name, given in flattened(asked).items():
        value = built_in.get(name) if given is None else given
        if value != saved.get(name) and not name.startswith(("n_episodes", "hardware.")):
            raise ConfigError(
                f"{KEY_OF_FIELD.get(name, name)}={value} conflicts with {saved.get(name)} in "
                f"{run_dir}. A resume may change only rounds and hardware."
            )

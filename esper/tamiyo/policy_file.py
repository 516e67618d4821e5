"""This module saves and loads a learned policy's weights and its network's specification."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from esper.config import NetworkConfig, TrainingConfig
from esper.errors import ConfigError, note_once
from esper.leyline.rules import unseen_rate_under
from esper.runs.folder import POLICY_FILE, holds_run, newest_checkpoint, read_result
from esper.tamiyo.features import without_costs
from esper.tamiyo.fit import PolicyFit
from esper.tamiyo.heads import PolicyNetwork
from esper.tamiyo.slotwise.fit import SlotwiseFit
from esper.tensor_files import DamagedFileError, load_tensors, save_tensors

Fit = PolicyFit | SlotwiseFit
POLICY_FORMAT = 3  # before it, no network chose a size, and no LSTM had an `unseen_rate`


@dataclass(frozen=True)
class SavedPolicy:
    """This is a trained policy loaded from disk: its network, how to build it, and its path."""

    network: PolicyNetwork
    fit: Fit
    path: Path


def fit_from(values: Mapping[str, Any]) -> Fit:
    """Return the settings that build a policy network, parsed from their saved dictionary."""
    if values.get("kind") != SlotwiseFit.kind:
        return PolicyFit(**values)
    # Files of version 0.2.0 have this feature's old name.
    features = ["initial_change" if name == "jolt" else name for name in values["features"]]
    return replace(SlotwiseFit(**values), features=features)


def save_policy(network: PolicyNetwork, fit: Fit, run_dir: Path) -> None:
    """Save a policy network's weights, and the settings that rebuild it, in a run's folder."""
    saved = {"format": POLICY_FORMAT, "fit": asdict(fit), "network": network.state_dict()}
    save_tensors(saved, run_dir / POLICY_FILE)


def read_policy(source: Path, trust: Collection[str] = ()) -> SavedPolicy:
    """Load a learned policy from a run's folder, a policy file or a checkpoint."""
    path = source if source.is_file() or source.suffix == ".pt" else source / POLICY_FILE
    if not path.is_file():
        raise ConfigError(
            f"There is no {path}. Name the folder of a run with policy=lstm or policy=slotwise "
            "that finished a round."
        )
    saved = _read_with_fallback(path)
    policy = saved.get("learner", saved)
    try:
        if isinstance(fit := fit_from(policy["fit"]), PolicyFit):
            NetworkConfig.build(fit.network).check_trusted(trust)
        network = fit.new_network()
        network.load_state_dict(policy["network"])
    except (AttributeError, KeyError, TypeError, RuntimeError):
        raise ConfigError(f"{path} holds no learned policy.") from None
    if fit.unseen_rate is None:
        fit = replace(fit, unseen_rate=_inferred_unseen_rate(saved, fit, path))
    return SavedPolicy(network, fit, path)


def _inferred_unseen_rate(saved: Mapping[str, Any], fit: Fit, path: Path) -> float:
    """Infer the learning-rate factor for new modules, for an old policy file that omits it.

    A checkpoint or the run's folder has the settings. For a lone file, use its budget's default: a
    network observes costs only if it was made under `budget=compute`.
    """
    if "config" in saved:
        run = TrainingConfig.from_dict(saved["config"])
    elif path.name == POLICY_FILE and holds_run(path.parent):
        run = read_result(path.parent)[0]
    else:
        reads_costs = isinstance(fit, SlotwiseFit) or without_costs(fit.features) != fit.features
        return unseen_rate_under("compute" if reads_costs else "batches")
    return unseen_rate_under(run.budget, run.unseen_rate)


def _read_with_fallback(path: Path) -> dict[str, Any]:
    """Read a policy file or, if it is damaged, the run's newest checkpoint, which has a copy."""
    try:
        return load_tensors(path, POLICY_FORMAT)
    except DamagedFileError:
        if path.name != POLICY_FILE or not (found := newest_checkpoint(path.parent)):
            raise
    note_once(f"warning: {path} is damaged, so {found[0].name} stands in.")
    return found[1]

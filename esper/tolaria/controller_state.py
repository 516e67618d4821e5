"""Saves and restores the state of the loop that adds modules to a model during training."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from esper.errors import ConfigError
from esper.kasmina.analysis.costs import SlotProfile
from esper.kasmina.analysis.flops import Flops
from esper.leyline.actions import TamiyoDecision
from esper.leyline.lifecycle import Lifecycle
from esper.leyline.plain_values import PLAIN, store_under
from esper.leyline.reports import SeedMetrics
from esper.leyline.slots import Sites
from esper.leyline.traces import HostState, Step
from esper.tamiyo.policy import TamiyoPolicy
from esper.tamiyo.tracker import SignalTracker
from esper.tolaria.budget import Budget
from esper.tolaria.controller import GrowthController

CONTROLLER_FORMAT = 3
OLDEST_FORMAT = 2  # its rules may lack `unseen_rate`, and its default policy was another

store_under(SlotProfile, backprop_flops="way_back")


@dataclass(frozen=True)
class _Record:
    """Defines how a checkpoint stores the policy's past decisions, observations and budget."""

    sites: Sites
    episode_length: int
    policy_rng_seed: int
    lifecycle: Lifecycle
    measured: dict[str, SeedMetrics]
    states: list[HostState]
    steps: list[Step]
    decision: TamiyoDecision | None
    budget: Budget
    host_flops: Flops  # a model that is loaded before `attach` is measured with its seeds
    places: dict[str, SlotProfile]


def save_controller(controller: GrowthController) -> dict[str, Any]:
    """Return a checkpoint of a model's added modules, their optimizers and the policy's history."""
    model = controller.model
    record = _Record(
        model.sites,
        controller.settings.length,
        controller.policy_rng_seed,
        model.lifecycle,
        controller.measured,
        controller.states,
        controller.steps,
        controller.decision,
        controller.budget,
        controller.costs.reference,
        dict(controller.costs.profiles),
    )
    return {
        "format": CONTROLLER_FORMAT,
        "record": PLAIN.unstructure(record),
        "model": model.state_dict(),
        "seed_trainer": controller.seed_trainer.state_dict(),
    }


def load_controller(controller: GrowthController, state: Mapping[str, Any]) -> None:
    """Load saved added modules and policy history into `controller`, or raise if they mismatch."""
    if not isinstance(state, Mapping) or "seed_trainer" not in state:
        raise ConfigError("This is not what a controller's state_dict() gave.")
    if state["format"] > CONTROLLER_FORMAT:
        raise ConfigError(f"The state has format {state['format']}; upgrade Esper to open it.")
    if state["format"] < OLDEST_FORMAT:
        raise ConfigError(
            "The state is of an earlier format. Load the model alone, and attach anew."
        )
    record, model = PLAIN.structure(state["record"], _Record), controller.model
    is_current = state["format"] == CONTROLLER_FORMAT
    if not is_current:
        rate = model.lifecycle.rules.unseen_rate
        record.lifecycle.rules = replace(record.lifecycle.rules, unseen_rate=rate)
    for name, saved, own in (
        ("slots", record.sites, model.sites),
        ("episode_length", record.episode_length, controller.settings.length),
        ("rules", record.lifecycle.rules, model.lifecycle.rules),
    ):
        if saved != own:
            raise ConfigError(f"The state was saved with {name}={saved}; attach was given {own}.")
    params, model.reference_params = model.reference_params, state["model"]["host_params"]
    costs = controller.costs
    controller.costs = saved_costs = replace(
        costs, reference=record.host_flops, profiles=record.places
    )
    try:
        policy = _replayed_policy(controller, record, must_agree=is_current)
    finally:
        model.reference_params, controller.costs = params, costs

    model.load_state_dict(state["model"])
    model.lifecycle = record.lifecycle
    model.run_at(model.lifecycle.rung)
    controller.seed_trainer.load_state_dict(state["seed_trainer"])
    controller.policy, controller.policy_rng_seed = policy, record.policy_rng_seed
    controller.measured, controller.decision = record.measured, record.decision
    controller.states, controller.steps = record.states, record.steps
    controller.budget, controller.costs = record.budget, saved_costs
    controller.tracker = SignalTracker()
    for seen in record.states:
        controller.tracker.update(seen.signals.metrics, seen.reports)


def lengthened(state: Mapping[str, Any], length: int) -> tuple[dict[str, Any], int]:
    """Return a copy of a checkpoint with a new total of decision steps, and that total.

    The length is never less than the number of steps that have already begun.
    """
    record = state["record"]
    length = max(length, len(record["steps"]) + bool(record["decision"]))
    return {**state, "record": record | {"episode_length": length}}, length


def first_seed_number(state: Mapping[str, Any]) -> int:
    """Return the number from which a checkpoint's run counts the modules that it adds."""
    return int(state["model"]["first_number"])


@torch.random.fork_rng(devices=[])
def _replayed_policy(
    controller: GrowthController, record: _Record, must_agree: bool
) -> TamiyoPolicy:
    """Return a new policy with its recurrent state rebuilt by replaying saved observations."""
    policy = controller.new_policy(record.policy_rng_seed)
    decisions = [*(step.decision for step in record.steps), *filter(None, [record.decision])]
    for step, (state, saved) in enumerate(zip(record.states, decisions, strict=False)):
        found = policy.decide(state.signals, state.reports, controller.masks(state))
        if must_agree and found.action != saved.action:
            raise ConfigError(
                f"The state was saved with another policy: at step {step} it chose "
                f"{saved.action.to_dict()}, and this one {found.action.to_dict()}."
            )
    return policy

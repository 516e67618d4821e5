"""This module words what a callback prints and logs about a model's growth."""

from torch import nn

from esper.kasmina.model import count_params
from esper.kasmina.seeds.ownership import numbered_seeds
from esper.leyline.actions import TEMPOS, LifecycleOp
from esper.nissa.growth import compute_spent, named_action
from esper.tolaria.controller import GrowthController


def about_decision(controller: GrowthController) -> str | None:
    """Return a text on the action that has just been taken, and its cost, unless it is to wait."""
    decision, model = controller.decision, controller.model
    if decision is None or decision.action.op is LifecycleOp.WAIT:
        return None
    params = model.reference_params + sum(map(count_params, model.seeds.values()))
    cost = controller.budget.cost / controller.costs.reference.training
    return (
        f"Esper, step {len(controller.steps) + 1} of {controller.settings.length}: "
        f"{named_action(decision.action.to_dict())}\n    {decision.reason}\n"
        f"    The model has {params:,} parameters, and a batch takes {cost:.2f}× its first FLOPs."
    )


def about_length(controller: GrowthController, remedy: str) -> str | None:
    """Return a text that ends with `remedy`, if the run has too few steps to blend a seed in."""
    steps, needed = controller.settings.length, min(TEMPOS) + 1
    if steps >= needed:
        return None
    return f"A seed does best with {needed} steps or more, and this run has {steps}. {remedy}"


def changed_scalars(controller: GrowthController) -> dict[str, float]:
    """Return the model's size and cost for a logger, if the latest step has changed them."""
    scalars = [
        {
            "esper/seeds": float(sum(each.alpha > 0 for each in state.reports.values())),
            "esper/params": float(state.signals.metrics.params),
            "esper/batch_cost": state.signals.metrics.flops / state.signals.metrics.host_flops,
        }
        for state in controller.states[-2:]
    ]
    return {} if scalars[-1] == scalars[0] else scalars[-1]


def summary(controller: GrowthController, host: nn.Module) -> str:
    """Return a text on the seeds that a model ends with and their cost, or on why it has none."""
    spent = compute_spent(controller.budget.spent, controller.budget.granted)
    if (added := count_params(host) - controller.model.reference_params) > 0:
        seeds = (f"{seed.blueprint} on {seed.site.submodule}" for _, seed in numbered_seeds(host))
        return f"Esper added {added:,} parameters. The seeds are {', '.join(seeds)}. {spent}"
    decisions = [step.decision for step in controller.steps]
    if any(each.action.op is LifecycleOp.GERMINATE for each in decisions):
        return f"Esper's seeds were removed, or never blended in, so nothing is added. {spent}"
    # Later decisions say only that too few steps are left.
    in_time = decisions[: max(controller.settings.length - min(TEMPOS), 1)]
    why = f"The policy's reason: {in_time[-1].reason}" if in_time else "No step was finished"
    return f"Esper grew nothing. {why}."

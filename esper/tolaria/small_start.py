"""Lets a policy choose which of a model's subnetworks a run starts with, and says why."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from torch import Tensor, nn

from esper.errors import ConfigError, users_code
from esper.kasmina.analysis.survey import probe
from esper.kasmina.calls import Inputs, prediction_of, tensors_in
from esper.kasmina.model import count_params
from esper.kasmina.subnetwork.ladder import (
    WHOLE_MODEL,
    Ladder,
    MeasuredSize,
    NoLadderError,
    find_ladder,
)
from esper.kasmina.subnetwork.parts import Climb
from esper.leyline.measures import counted
from esper.leyline.on_demand import OnDemand
from esper.leyline.reports import Rung
from esper.tamiyo.policy import Starter
from esper.tasks.muon import muon_flops

# A batch's time is estimated in FLOPs at the device's peak. Besides its own FLOPs, it spends this
# many on calling each layer, on updating each weight, and on moving each activation. They are rough
# fits to `python -m experiments.standard choosing`. A GPU does far more in the time of one call.
PER_LAYER, PER_LAYER_ON_A_GPU, PER_WEIGHT, PER_VALUE = 2e7, 1e9, 300.0, 900.0


@dataclass(frozen=True)
class WholeBudget:
    """Describes a run's budget by what it buys the whole model.

    Attributes:
        batches: The batches that its FLOPs pay for, or infinity if only its time is limited.
        batches_in_time: The batches that fit in its time, or infinity.
        batch_size: The examples in a batch.
        batch_flops: The training FLOPs of a batch.
        epoch: The batches in one pass over the training data, if that is known.
    """

    batches: float
    batches_in_time: float
    batch_size: float
    batch_flops: float
    epoch: float | None


def rungs_of(
    ladder: Ladder, allowed: WholeBudget, model: nn.Module, example: Inputs
) -> Sequence[Rung]:
    """Return what a policy is told of each subnetwork: its costs, and what the budget buys it.

    The first rung, which is the whole model, can be read without a search of the ladder.
    """
    per_layer = PER_LAYER if next(model.parameters()).is_cpu else PER_LAYER_ON_A_GPU
    targets = _predictions_per_example(model, example)

    def time_of(each: MeasuredSize) -> float:
        overhead = per_layer * each.layers + PER_WEIGHT * each.params
        return (
            each.cost * allowed.batch_flops
            + PER_VALUE * each.values * allowed.batch_size
            + overhead
        )

    def rung(description: str, params: int, cost: float, time: float) -> Rung:
        batches = min(allowed.batches / cost, allowed.batches_in_time / time)
        examples, epochs = batches * allowed.batch_size, allowed.epoch and batches / allowed.epoch
        return Rung(description, params, cost, time, batches, examples, examples * targets, epochs)

    def rungs() -> Iterator[Rung]:
        yield rung(WHOLE_MODEL, count_params(model), 1.0, 1.0)
        for each in islice(ladder, 1, None):
            yield rung(each.description, each.params, each.cost, time_of(each) / time_of(ladder[0]))

    return OnDemand(rungs())


def _predictions_per_example(model: nn.Module, example: Inputs) -> int:
    """Count the tokens, pixels or frames of an example for which a model makes a prediction."""
    prediction = prediction_of(probe(model, example))
    if not isinstance(prediction, Tensor):
        return 1
    reads_tokens = not any(map(Tensor.is_floating_point, tensors_in(example)))
    return math.prod(prediction.shape[1:-1] if reads_tokens else prediction.shape[2:])


def chosen_climb(
    model: nn.Module, example: Inputs, allowed: WholeBudget, starter: Starter
) -> Climb:
    """Return a model's ladder down to the rung that a policy picks.

    Raises:
        NoLadderError: The model has no ladder, or the policy picks the whole of it.
    """
    ladder = find_ladder(model, example)
    rungs = rungs_of(ladder, allowed, model, example)
    if not (start := chosen_rung(rungs, starter)):
        raise NoLadderError("on this budget, a part of it is not expected to do better")
    return climb_from(start, ladder, rungs)


def chosen_rung(rungs: Sequence[Rung], starter: Starter) -> int:
    """Return the rung that a policy picks, or raise `ConfigError` if there is no such rung."""
    with users_code("The policy fails to choose a starting size"):
        start = starter(rungs)
    if type(start) is not int or start < 0 or not next(islice(rungs, start, None), None):
        raise ConfigError(
            f"The policy starts at rung {start!r}, and this model has rungs 0 to {len(rungs) - 1}."
        )
    return start


def climb_from(start: int, ladder: Ladder, rungs: Sequence[Rung]) -> Climb:
    """Return the part of a ladder that a run can reach from rung `start`."""
    sizes = (each.size for each in islice(ladder, start + 1))
    return Climb(tuple(sizes), tuple(islice(rungs, start + 1)))


def with_muons_cost(
    climb: Climb, matrices: Mapping[str, Tensor], batch_flops: float, whole_uses_muon: bool
) -> Climb:
    """Return a climb whose costs include the FLOPs of Muon's updates of `matrices`.

    Muon is cheap only on narrow layers, so a subnetwork may use it where the whole model would not.
    Charging for it keeps the two at equal compute.
    """
    updates = [
        sum(muon_flops(size.shape_of(k, m)) for k, m in matrices.items() if size.runs(k))
        for size in climb.sizes
    ]
    whole = batch_flops + updates[0] * whole_uses_muon
    rungs = (
        replace(rung, cost=(rung.cost * batch_flops + update) / whole)
        for rung, update in zip(climb.rungs, updates, strict=True)
    )
    return climb._replace(rungs=tuple(rungs))


def announcement(choice: Climb | NoLadderError) -> str:
    """Return the sentence that tells a user which size the run starts with, and why."""
    if isinstance(choice, NoLadderError):
        return f"Training {WHOLE_MODEL}, since {choice}."
    whole, first = choice.rungs[0], choice.rungs[-1]
    if whole.epochs and first.epochs:
        given, bought = counted(whole.epochs, "epoch", "epochs"), counted(first.epochs, "", "")
    else:
        given, bought = counted(whole.examples, "example", "examples"), f"{first.examples:,.0f}"
    verb = "pays" if given.startswith("1 ") else "pay"
    return (
        f"Starting with {first.description}: "
        f"{given} of the whole model {verb} for {bought.strip()} of this."
    )

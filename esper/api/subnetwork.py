"""Defines `esper.subnetwork`, which sizes a model for a budget, for any trainer to train."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Generic, TypeVar, cast

from torch import nn

from esper.errors import ConfigError, users_code
from esper.kasmina.analysis.batching import batching_of
from esper.kasmina.analysis.flops import EXAMPLES, count_flops
from esper.kasmina.analysis.survey import initialise_lazy_layers, probe
from esper.kasmina.calls import Inputs, batch_size_of, evaluating, with_batch_size
from esper.kasmina.copies import copy_of, copy_with
from esper.kasmina.model import check_host
from esper.kasmina.saving.grown import bare_host
from esper.kasmina.subnetwork.compacting import set_layers_in_config
from esper.kasmina.subnetwork.ladder import WHOLE_MODEL, NoLadderError
from esper.kasmina.subnetwork.parts import WHOLE
from esper.kasmina.subnetwork.resizing import ResizableModel
from esper.nissa.console import plain_console
from esper.seeding import seeded
from esper.tamiyo.sizing import starting_rung
from esper.tolaria.small_start import WholeBudget, announcement, chosen_climb

M = TypeVar("M", bound=nn.Module)
USUAL_BATCH_SIZE = 32


@dataclass(frozen=True)
class Subnetwork(Generic[M]):
    """Holds the part of a model that suits a budget, and the way back to the whole architecture.

    Attributes:
        model: An ordinary, smaller model of the same class, to train in place of the whole. For
            `from_pretrained`, save `to_full()` and not this.
        flops_ratio: Its training FLOPs over the whole model's. For the same compute, divide your
            epochs or steps by this.
        description: Its size in words, such as "half the channels".
    """

    model: M = field(repr=False)
    flops_ratio: float
    description: str
    _template: ResizableModel = field(repr=False)  # it keeps the dormant weights

    def to_full(self, state_dict: Mapping[str, Any] | None = None) -> M:
        """Return a model of the original architecture that answers as the trained part does.

        Args:
            state_dict: The weights of `model`, if it does not hold them itself, as when they are
                sharded or in a checkpoint.

        Returns:
            A new model, in `model`'s mode and on the original's device. Its dormant parts have zero
            outgoing weights, so it can be trained further.
        """
        whole = copy_with(self._template, self._template.model)
        with users_code("These are not the subnetwork's weights"):
            whole.model.load_state_dict(
                self.model.state_dict() if state_dict is None else state_dict
            )
        whole.resize(WHOLE)
        return cast(M, whole.model.train(self.model.training))


def subnetwork(
    model: M,
    example_input: Inputs,
    *,
    train_examples: float,
    dataset_size: int | None = None,
    batch_size: int | None = None,
    quiet: bool = False,
) -> Subnetwork[M]:
    """Choose the part of an untrained model that should learn most from a budget of compute.

    A model that is trained already, has no parts to leave out or suits its budget comes back whole.

    Args:
        model: The model, which is left unchanged. Wrap and shard the result, and not this.
        example_input: A batch for it: a tensor, a tuple of arguments or a mapping of keywords.
        train_examples: The budget: the compute of training the whole model on this many examples.
        dataset_size: The examples in the training data. With it, no size is chosen that would only
            go over them more often than helps.
        batch_size: The examples in a training batch; by default the example's, but at least 32.
        quiet: Do not print what was chosen and why.

    Returns:
        The smaller model, its share of the FLOPs, and a way back to the whole.
    """
    check_host(model)
    given = {
        "train_examples": train_examples,
        "dataset_size": dataset_size,
        "batch_size": batch_size,
    }
    for name, value in given.items():
        is_optional = value is None and name != "train_examples"
        if not (is_optional or (isinstance(value, Real) and 0 < float(value) < math.inf)):
            raise ConfigError(f"{name} must be a number above 0; got {value!r}.")
    whole = copy_of(bare_host(model))
    example_input = batching_of(whole, example_input).marked(example_input)
    example = with_batch_size(example_input, EXAMPLES)
    with users_code("The model fails on example_input", "Give a batch of its inputs, batch first."):
        probe(whole, example)
    with seeded(0):
        initialise_lazy_layers(whole, example)
    size = batch_size or max(batch_size_of(example_input) or 0, USUAL_BATCH_SIZE)
    template, ratio, description = ResizableModel(whole), 1.0, WHOLE_MODEL
    with evaluating(whole), seeded(0), users_code("The model's FLOPs cannot be counted"):
        flops = count_flops(whole, example, EXAMPLES).training * size
    epoch = dataset_size and dataset_size / size
    allowed = WholeBudget(train_examples / size, math.inf, size, flops, epoch)
    try:
        climb = chosen_climb(whole, example, allowed, starting_rung)
        template.start_at(climb.sizes[-1])
        ratio, description = climb.rungs[-1].cost, climb.rungs[-1].description
        line = announcement(climb)
    except NoLadderError as error:
        line = announcement(error)
    plain_console(quiet).print(line)
    set_layers_in_config(small := copy_of(whole), template.size)
    return Subnetwork(cast(M, small), ratio, description, template)

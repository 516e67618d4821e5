"""This module estimates the memory for a task's data, its model and the modules added to it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from esper.kasmina.analysis.footprints import SMALL, host_footprint, seed_footprint, size_of
from esper.kasmina.calls import Inputs, map_tensors, tensors_in
from esper.kasmina.seeds.registry import blueprints_for
from esper.leyline.slots import SLOT_ORDER
from esper.seeding import seeded
from esper.tasks.custom import TensorTask
from esper.tasks.task import StoredTask


@dataclass(frozen=True)
class TaskFootprint:
    """This is an estimate of the memory that training one model on a task takes, in bytes."""

    data: int
    weights: int
    fixed: int  # frozen weights and buffers
    seed_weights: int
    training: float  # the activations of a batch, the seeds' included
    validation: float  # the inputs that are scored after every step


def task_footprint(
    task: StoredTask[Any], slots: Collection[str], max_seeds: int | None
) -> TaskFootprint:
    """Estimate a training run's memory, assuming the largest modules are added to the model."""
    inputs, targets = task.example()
    with seeded(0):
        host, inputs = _host_to_measure(task, inputs)
    sites = task.declared_sites(host) or task.sites  # the latter builds a real host
    sites = {slot: site for slot, site in sites.items() if slot in slots or slot not in SLOT_ORDER}
    with seeded(0):
        own, shapes = host_footprint(host, sites, inputs)
    blueprints = blueprints_for(sites) if sites else {}
    seeds = [
        [seed_footprint(sites[slot], *blueprint, shape) for blueprint in blueprints.items()]
        for slot, shape in shapes.items()
    ]

    def largest(part: str, count: int | None = max_seeds) -> int:
        by_slot = (max((getattr(seed, part) for seed in some), default=0) for some in seeds)
        return sum(sorted(by_slot, reverse=True)[:count])

    gradients = 2 * max(own.largest, largest("largest", 1))  # into a layer, and out of it
    activations = own.activations + largest("activations") + gradients
    splits = (vars(split).values() for split in (task.train, task.validation, task.test))
    return TaskFootprint(
        data=size_of(each for values in splits for each in values if isinstance(each, Tensor)),
        weights=own.weights,
        fixed=own.fixed,
        seed_weights=largest("weights"),
        training=activations * task.batch_size / len(targets),
        validation=size_of(tensors_in(inputs)) * len(task.step_validation) / len(targets),
    )


def _host_to_measure(task: StoredTask[Any], inputs: Inputs) -> tuple[nn.Module, Inputs]:
    """Return a model and inputs for estimating memory, on the `meta` device if large."""
    if not (task.own_host or isinstance(task, TensorTask)):
        with torch.device("meta"):
            host = task.build_host()
        widest = max(max(each.shape) for each in host.parameters())
        values = widest * sum(each.numel() for each in tensors_in(inputs))
        if max(sum(each.numel() for each in host.parameters()), values) >= SMALL:
            return host, map_tensors(lambda tensor: tensor.to("meta"), inputs)
    return task.build_host().to(task.device), inputs

"""This module builds and checks the host (the model to train) that `task.host._target_` names."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from esper.errors import ConfigError, users_code
from esper.kasmina.analysis.survey import initialise_lazy_layers
from esper.kasmina.calls import Inputs, call, prediction_of, with_batch_size
from esper.kasmina.model import check_host
from esper.seeding import seeded
from esper.tasks.objective import infer_objective
from esper.tasks.task import StoredTask

ADVICE = "Its arguments go in task.host.kwargs."


def default_host(task: StoredTask[Any]) -> nn.Module:
    """Build the task's built-in network. This is the default `task.host._target_`.

    Args:
        task: The loaded task, with its `task.host.` settings.

    Returns:
        A new CNN for images, a transformer for text, an MLP for a table, or what a `CustomTask`
        builds.
    """
    return task.builtin_host()


def with_own_host(task: StoredTask[Any]) -> StoredTask[Any]:
    """Return a copy of the task that trains the user's model class, after a trial forward pass."""
    config, known = task.config.host, task.host_arguments()
    about, build = str(config), config.builder(**known)
    task = replace(task, own_host=build, slot_names=config.slots)
    inputs, targets = task.example()
    task = replace(task, own_host=partial(_with_weights, build, with_batch_size(inputs, 2)))
    problem = (
        f"{about}, built with {build.keywords}, fails on inputs of shape {tuple(inputs.shape)}"
    )
    with users_code(problem, ADVICE):
        host, output = first_output(task.build_host, inputs)
    classes = known.get("num_classes")
    if outputs := classes or known.get("vocab_size"):
        targets = torch.full_like(targets, outputs - 1)
    found = infer_objective(host, (inputs, targets), output, task.objective.own_loss)
    if classes and (outputs := prediction_of(output).size(-1)) != classes:
        raise ConfigError(
            f"{about} has {outputs} outputs, for {classes} classes. {ADVICE[:-1]}, "
            f"as in task.host.kwargs.num_classes={classes}."
        )
    return replace(task, objective=replace(task.objective, probabilities=found.probabilities))


def _with_weights(build: Callable[[], nn.Module], example: Inputs) -> nn.Module:
    """Build a user's model, and give any lazy layers their weights."""
    if isinstance(host := build(), nn.Module):  # anything else is refused by `check_host`
        initialise_lazy_layers(host, example)
    return host


def first_output(build_host: Callable[[], nn.Module], inputs: Inputs) -> tuple[nn.Module, Any]:
    """Return a newly built model and its output on `inputs`; raise if builds share weights."""
    with seeded(0), torch.no_grad():
        host, another = build_host(), build_host()
        check_host(host)
        output = call(host.eval(), inputs)
    if {each for each in host.parameters() if each.requires_grad} & set(another.parameters()):
        raise ConfigError(
            "Two hosts share their weights, so each would train the other. "
            "The function that builds them must return a new model every time."
        )
    return host, output

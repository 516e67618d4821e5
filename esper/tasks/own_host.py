"""`task.host._target_`: the user's own host, on any task."""

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from esper.errors import ConfigError, users_code
from esper.kasmina.calls import Inputs, call, prediction_of
from esper.kasmina.model import check_host, seeded
from esper.tasks.objective import infer_objective
from esper.tasks.task import StoredTask

ADVICE = "Its arguments go in task.host.kwargs."


def with_own_host(task: StoredTask[Any]) -> StoredTask[Any]:
    """Import it, and try it once on the data, so that a misfit shows before any work."""
    config, known = task.config.host, task.host_arguments()
    about = f"task.host._target_={config._target_}"
    try:
        target = pkgutil.resolve_name(config._target_ or "")
        asked = inspect.signature(target).parameters
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ConfigError(f"Cannot import {about}: {error}.") from None
    kwargs = {name: value for name, value in known.items() if name in asked} | config.kwargs
    task = replace(task, own_host=partial(target, **kwargs), slot_names=config.slots)
    inputs, targets = task.example()
    problem = f"{about}, built with {kwargs}, fails on inputs of shape {tuple(inputs.shape)}"
    with users_code(problem, ADVICE):
        output = first_output(task.build_host, inputs)
    classes = known.get("num_classes")
    if outputs := classes or known.get("vocab_size"):
        targets = torch.full_like(targets, outputs - 1)
    infer_objective(output, targets, task.objective.own_loss)
    if classes and (outputs := prediction_of(output).size(-1)) != classes:
        raise ConfigError(
            f"{about} has {outputs} outputs, for {classes} classes. {ADVICE[:-1]}, "
            f"as in task.host.kwargs.num_classes={classes}."
        )
    return task


def first_output(build_host: Callable[[], nn.Module], inputs: Inputs) -> Any:
    """Of a host from the user's function, which has to build a new one each time."""
    with seeded(0), torch.no_grad():
        host, another = build_host(), build_host()
        check_host(host)
        output = call(host.eval(), inputs)
    if {each for each in host.parameters() if each.requires_grad} & set(another.parameters()):
        raise ConfigError(
            "Two hosts share their weights, so each would train the other. "
            "The function that builds them must return a new model every time."
        )
    return output

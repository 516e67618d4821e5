"""`task.host._target_`: the user's own host, on any task."""

import inspect
import pkgutil
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from esper.errors import ConfigError, EsperError
from esper.kasmina.calls import call
from esper.kasmina.model import check_host, seeded
from esper.tasks.objective import infer_objective
from esper.tasks.task import StoredTask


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
    try:
        with seeded(0), torch.no_grad():
            host = task.build_host()
            check_host(host)
            output = call(host.eval(), inputs)
    except EsperError:
        raise
    except Exception as error:  # anything, since the code is the user's
        raise ConfigError(
            f"{about}, built with {kwargs}, fails on inputs of shape {tuple(inputs.shape)} "
            f"({type(error).__name__}: {error}). Its arguments go in task.host.kwargs."
        ) from None
    if outputs := known.get("num_classes") or known.get("vocab_size"):
        targets = torch.full_like(targets, outputs - 1)
    infer_objective(output, targets, task.objective.own_loss)
    return task

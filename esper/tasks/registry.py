"""Loads tasks by name, both the built-in ones and those that users register."""

from collections.abc import Callable
from typing import Any

from esper.config import TaskConfig
from esper.config.registry import TASKS, Maker, refuse_kwargs
from esper.errors import users_code
from esper.tasks.assorted.mix import assorted
from esper.tasks.custom import tensor_task
from esper.tasks.hosts import with_own_host
from esper.tasks.images import loading as images
from esper.tasks.recorded.task import recorded
from esper.tasks.task import StoredTask
from esper.tasks.text import loading as text


def _table(config: TaskConfig) -> StoredTask[Any]:
    from esper.tasks.tables.loading import users_table  # pandas is slow to import

    return users_table(config)


BUILT_IN: dict[str, Callable[[TaskConfig], StoredTask[Any]]] = {
    "cifar10": images.cifar10,
    "digits": images.digits,
    "images": images.users_images,
    "torchvision": images.vision_set,
    "tinystories": text.tinystories,
    "text": text.users_text,
    "table": _table,
    "assorted": assorted,
    "recorded": recorded,
}


def register_task(name: str) -> Callable[[Maker], Maker]:
    """Return a decorator that registers your own data and model, for `task=NAME` to select.

    Args:
        name: What `task=` calls it.

    Returns:
        A decorator, for a function that takes the `task.` settings, and `task.kwargs` by name,
        and returns a `CustomTask`.
    """
    return TASKS.register(name, BUILT_IN)


def load_task(config: TaskConfig) -> StoredTask[Any]:
    """Load the task that the settings name, with its data and the model to train on it."""
    config.host.builder()  # a `_target_` that cannot be imported is refused before data is read
    if config.dataset in BUILT_IN:
        refuse_kwargs("task", config.kwargs, config.dataset)
        task = BUILT_IN[config.dataset](config)
    else:
        load = TASKS.configured(config.dataset, config.kwargs, BUILT_IN)
        with users_code(f"The task {config.dataset} cannot be loaded"):
            given = load(config)
        task = tensor_task(given, config)
    return task if config.host.is_built_in else with_own_host(task)

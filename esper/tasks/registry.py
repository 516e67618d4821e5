"""Tasks by name: the built-in ones, and those that users add."""

from collections.abc import Callable
from typing import Any, TypeVar

from esper.config import TaskConfig
from esper.errors import ConfigError, not_registered
from esper.tasks.custom import CustomTask, tensor_task
from esper.tasks.images import loading as images
from esper.tasks.own_host import with_own_host
from esper.tasks.task import StoredTask
from esper.tasks.text import loading as text

T = TypeVar("T", bound=Callable[[TaskConfig], CustomTask])

BUILT_IN: dict[str, Callable[[TaskConfig], StoredTask[Any]]] = {
    "cifar10": images.cifar10,
    "digits": images.digits,
    "images": images.users_images,
    "torchvision": images.vision_set,
    "tinystories": text.tinystories,
    "text": text.users_text,
}
USERS_TASKS: dict[str, Callable[[TaskConfig], CustomTask]] = {}


def register_task(name: str) -> Callable[[T], T]:
    """Decorate a function that takes the `task.` settings and returns a `CustomTask`."""

    def add(load: T) -> T:
        if name in BUILT_IN:
            raise ConfigError(f"{name!r} is a built-in task. Choose another name.")
        USERS_TASKS[name] = load
        return load

    return add


def load_task(config: TaskConfig) -> StoredTask[Any]:
    if config.dataset in BUILT_IN:
        task = BUILT_IN[config.dataset](config)
    elif config.dataset in USERS_TASKS:
        task = tensor_task(USERS_TASKS[config.dataset](config), config)
    else:
        raise not_registered("task.dataset", config.dataset, [*BUILT_IN, *USERS_TASKS])
    return with_own_host(task) if config.host._target_ else task

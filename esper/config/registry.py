"""Users' own parts, by name. A part's settings are its keyword arguments, given as `kwargs`."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, TypeVar

from esper.config.composer import CONF_DIR
from esper.errors import ConfigError, not_registered

Maker = TypeVar("Maker", bound=Callable[..., Any])


class Registry(dict[str, Callable[..., Any]]):
    """The functions or classes of one kind. `key` is the setting that names them."""

    def __init__(
        self, kind: str, key: str, arguments: int = 0, offered: Collection[str] = ()
    ) -> None:
        """Esper passes the first `arguments` itself, and those of `offered` that a part names."""
        self.kind, self.key, self.arguments, self.offered = kind, key, arguments, offered

    def register(self, name: str, built_in: Collection[str] = ()) -> Callable[[Maker], Maker]:
        if not isinstance(name, str):
            raise ConfigError(f'A {self.kind} needs a name: @esper.register_{self.kind}("NAME").')

        def add(part: Maker) -> Maker:
            option = CONF_DIR / self.key.split(".")[0] / f"{name}.yaml"  # Hydra would take that
            if name in built_in or option.is_file():
                raise ConfigError(f"{name!r} is a built-in {self.kind}. Choose another name.")
            self[name] = part
            return part

        return add

    def configured(
        self, name: str, kwargs: Mapping[str, Any], built_in: Collection[str] = ()
    ) -> "partial[Any]":
        if name not in self:
            raise not_registered(self.key, name, [*built_in, *self])
        part = self[name]
        # A callback's class is built from its settings alone, and its instance takes the event.
        arguments = 0 if self is CALLBACKS and isinstance(part, type) else self.arguments
        return with_settings(f"The {self.kind} {name}", part, kwargs, arguments, self.offered)


TASKS = Registry("task", "task.dataset", arguments=1)
REWARDS = Registry("reward", "rewards.family", arguments=2)
POLICIES = Registry("policy", "policy.name", offered=("rng_seed", "blueprints"))
LEARNERS = Registry("learner", "learner.name", arguments=1)
FEATURES = Registry("feature", "features.names", arguments=2)
SLOT_FEATURES = Registry("feature", "features.names", arguments=2)
CALLBACKS = Registry("callback", "callbacks.names", arguments=1)
REGISTRIES = (TASKS, REWARDS, POLICIES, LEARNERS, FEATURES, SLOT_FEATURES, CALLBACKS)


def users_options() -> dict[str, dict[str, dict[str, Any]]]:
    """By group and then by name, what `task=NAME` and its like set."""
    found = {}
    for registry in (TASKS, REWARDS, POLICIES, LEARNERS):
        group, key = registry.key.split(".")
        found[group] = {name: {key: name} for name in registry}
    return found


def with_settings(
    title: str,
    part: Callable[..., Any],
    kwargs: Mapping[str, Any],
    arguments: int,
    offered: Collection[str] = (),
) -> "partial[Any]":
    """`part` bound to `kwargs`, which are refused now if it would refuse them when called."""
    signature, given = inspect.signature(part), named_by(part, dict.fromkeys(offered))
    try:
        signature.bind_partial(*[None] * arguments)
    except TypeError:
        raise ConfigError(
            f"{title} takes {signature}, and is given {arguments} by position."
        ) from None
    try:
        for bind in (signature.bind_partial, signature.bind):  # a misspelling is told first
            bind(*[None] * arguments, **{**given, **kwargs})
    except TypeError as error:
        own = [name for name in list(signature.parameters)[arguments:] if name not in given]
        settings = ", ".join(own) or "none"
        raise ConfigError(f"{title}: {error}. Its settings are: {settings}.") from None
    return partial(part, **kwargs)


def named_by(part: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `offered` that its signature asks for."""
    asked = inspect.signature(part).parameters
    return {name: value for name, value in offered.items() if name in asked}


def refuse_kwargs(key: str, kwargs: Mapping[str, Any], name: str) -> None:
    if kwargs:
        raise ConfigError(f"{key}.kwargs is for a part of your own, and {name} is built in.")

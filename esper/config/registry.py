"""This module registers user-written tasks, rewards and so on, and checks their arguments.

A part is named either by the name that it was registered under, or by an import path in
`_target_`. Either way, its settings are the keyword arguments in `kwargs`.
"""

import inspect
import pkgutil
from collections.abc import Callable, Collection, Mapping
from functools import partial
from importlib import import_module
from typing import Any, ClassVar, TypeVar

from esper.config.schema import CONF_DIR, Settings
from esper.errors import ConfigError, not_registered

Maker = TypeVar("Maker", bound=Callable[..., Any])


class Registry(dict[str, Callable[..., Any]]):
    """A registry looks up user-written functions or classes of one kind, such as tasks, by name.

    `key` is the setting that chooses among them. Esper calls a part with `arguments` positional
    arguments, and with those keywords in `offered` that its signature names. `parts` are there from
    the start.
    """

    def __init__(
        self,
        kind: str,
        key: str,
        arguments: int = 0,
        offered: Collection[str] = (),
        parts: Mapping[str, Any] = {},
    ) -> None:
        super().__init__(parts)
        self.kind, self.key, self.arguments, self.offered = kind, key, arguments, offered

    def register(self, name: str, built_in: Collection[str] = ()) -> Callable[[Maker], Maker]:
        """Return a decorator that registers a function or class as `name`, unless that is taken."""
        if not isinstance(name, str):
            raise ConfigError(f'A {self.kind} needs a name: call the decorator with ("NAME").')

        def add(part: Maker) -> Maker:
            option = CONF_DIR / self.key.split(".")[0] / f"{name}.yaml"  # it would hide the part
            if name in built_in or option.is_file():
                raise ConfigError(f"{name!r} is a built-in {self.kind}. Choose another name.")
            self[name] = part
            return part

        return add

    def configured(
        self, name: str, kwargs: Mapping[str, Any], built_in: Collection[str] = ()
    ) -> "partial[Any]":
        """Return the callable registered as `name`, as a `partial` with its checked `kwargs`."""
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
    """Return a Hydra config option for each registered task, reward, policy and learner."""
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
    """Return `partial(part, **kwargs)`, or raise if the arguments do not fit the signature."""
    signature, given = inspect.signature(part), named_by(part, dict.fromkeys(offered))
    try:
        signature.bind_partial(*[None] * arguments)
    except TypeError:
        raise ConfigError(
            f"{title} takes {signature}, and is given {arguments} by position."
        ) from None
    try:
        for bind in (signature.bind_partial, signature.bind):  # report unknown names first
            bind(*[None] * arguments, **{**given, **kwargs})
    except TypeError as error:
        own = [name for name in list(signature.parameters)[arguments:] if name not in given]
        settings = ", ".join(own) or "none"
        raise ConfigError(f"{title}: {error}. Its settings are: {settings}.") from None
    return partial(part, **kwargs)


def named_by(part: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `offered` whose keys are parameter names of the callable `part`."""
    asked = inspect.signature(part).parameters
    return {name: value for name, value in offered.items() if name in asked}


def refuse_kwargs(key: str, kwargs: Mapping[str, Any], name: str) -> None:
    """Raise `ConfigError` if `kwargs` are given for a built-in component, which takes none."""
    if kwargs:
        raise ConfigError(f"{key}.kwargs is for a part of your own, and {name} is built in.")


def trusted(trust: str | Collection[str], *more: str | None) -> list[str]:
    """Combine `trust` and `more` into one list of the import paths that the user allows to run."""
    return [*([trust] if isinstance(trust, str) else trust), *filter(None, more)]


class Part(Settings):
    """This base class is for settings that choose a class or function by its import path.

    A subclass declares `_target_` and `kwargs` as settings. A null target means `built_in`.
    """

    built_in: ClassVar[str]
    _target_: str | None
    kwargs: dict[str, Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._target_ = self._target_ or self.built_in
        if not all(map(str.isidentifier, self._target_.split("."))):
            raise ConfigError(
                f"{self.prefix}_target_ must be a name such as my.module.Net; "
                f"got {self._target_!r}."
            )
        if self.kwargs and self.is_built_in:
            raise ConfigError(f"{self.prefix}kwargs needs a {self.prefix}_target_ of your own.")

    @property
    def is_built_in(self) -> bool:
        """Say whether `_target_` names Esper's default class or function, rather than a user's."""
        return self._target_ in (None, self.built_in)

    def __str__(self) -> str:
        return f"{self.prefix}_target_={self._target_}"

    def builder(self, **offered: Any) -> "partial[Any]":
        """Import the callable at `_target_`, and return it as a `partial` with its arguments."""
        try:
            target = _imported(self._target_ or self.built_in)
            asked = named_by(target, offered)
        except Exception as error:  # importing runs the user's code
            raise ConfigError(f"Cannot import {self}: {error}.") from None
        return partial(target, **asked | self.kwargs)

    def check_trusted(self, trust: Collection[str]) -> None:
        """Raise if the `_target_` import path is neither Esper's default nor listed in `trust`."""
        if not self.is_built_in and self._target_ not in trusted(trust):
            raise ConfigError(
                f"The saved settings have {self}, and Esper imports no code on a file's word. "
                f"If you trust it, add trust={self._target_} "
                f"(in Python, trust=[{self._target_!r}])."
            )


def _imported(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except AttributeError as error:
        if hasattr(error.obj, "__path__"):  # `resolve_name` hides why a submodule failed to import
            import_module(f"{error.obj.__name__}.{error.name}")  # type: ignore[attr-defined]
        raise

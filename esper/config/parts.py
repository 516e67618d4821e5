"""Parts that are built from a `_target_` node: the host, Tamiyo's network and the trainer."""

from collections.abc import Collection
from functools import partial
from typing import Any, ClassVar

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from esper.config.registry import named_by
from esper.config.schema import Settings
from esper.errors import ConfigError


def trusted(trust: str | Collection[str], *more: str | None) -> list[str]:
    """One name is not a list of its letters."""
    return [*([trust] if isinstance(trust, str) else trust), *filter(None, more)]


class Part(Settings):
    """A subclass declares `_target_` and `kwargs` as settings. A null target is the built-in."""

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
        return self._target_ in (None, self.built_in)

    def __str__(self) -> str:
        return f"{self.prefix}_target_={self._target_}"

    def builder(self, **offered: Any) -> "partial[Any]":
        """The target, bound to `kwargs` and to those of `offered` that its signature names."""
        try:
            # `kwargs` stay plain values: Hydra would run a `_target_` or a `${...}` among them.
            target = instantiate({"_target_": self._target_ or self.built_in}, _partial_=True).func
            asked = named_by(target, offered)
        except (InstantiationException, ValueError) as error:
            while error.__cause__:
                error = error.__cause__  # type: ignore[assignment]
            raise ConfigError(f"Cannot import {self}: {error}.") from None
        return partial(target, **asked | self.kwargs)

    def check_trusted(self, trust: Collection[str]) -> None:
        """A file may be a stranger's, so code that it names is imported only if its user does."""
        if not self.is_built_in and self._target_ not in trusted(trust):
            raise ConfigError(
                f"The saved settings have {self}, and Esper imports no code on a file's word. "
                f"If you trust it, add trust={self._target_} "
                f"(in Python, trust=[{self._target_!r}])."
            )

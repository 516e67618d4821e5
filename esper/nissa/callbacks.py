"""This module passes a run's events to users' callbacks, which may stop the run."""

from collections.abc import Callable, Sequence
from typing import Any

from esper.config import CallbacksConfig
from esper.config.registry import CALLBACKS, Maker
from esper.errors import ConfigError, users_code

Callback = Callable[[Any], object]


class StopRun(Exception):
    """A callback raises this, with a reason, to stop training after this iteration or step."""


def register_callback(name: str) -> Callable[[Maker], Maker]:
    """Return a decorator that registers a callback, which will be called with a run's events.

    Args:
        name: What `callbacks.names` calls it.

    Returns:
        A decorator, for a function of an event, or for a class whose instances are one.
        Either takes `callbacks.kwargs.NAME` by name.
    """
    return CALLBACKS.register(name)


class Callbacks:
    """This class passes each event to all the user's callbacks, and notes any request to stop."""

    def __init__(self, config: CallbacksConfig, given: Sequence[Callback] = ()) -> None:
        self.stop_reason: str | None = None
        self._callbacks = [_built(*each) for each in config.chosen.items()]
        self.add(given)

    def add(self, callbacks: Sequence[Callback]) -> None:
        """Append plain functions to the callbacks that receive the run's events."""
        if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
            raise ConfigError("callbacks must be a list of functions, each of one event.")
        self._callbacks += callbacks

    def __call__(self, event: object) -> None:
        for callback in self._callbacks:
            try:
                callback(event)
            except StopRun as stop:
                self.stop_reason = self.stop_reason or str(stop) or "no reason was given"


def _built(name: str, kwargs: dict[str, Any]) -> Callback:
    configured = CALLBACKS.configured(name, kwargs)
    with users_code(f"The callback {name} cannot be built"):
        callback: Callback = configured() if isinstance(configured.func, type) else configured
    if not callable(callback):
        raise ConfigError(f"The callback {name} needs a method __call__(event).")
    return callback

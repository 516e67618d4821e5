"""Faults that a user can mend. The commands print them without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class EsperError(Exception):
    """Something went wrong, and the message says what to do about it."""


class ConfigError(EsperError, ValueError):
    """A setting, or a file of settings, is not acceptable."""


def not_registered(key: str, name: str, known: list[str]) -> ConfigError:
    return ConfigError(
        f"{key} must be one of {', '.join(known)}; got {name!r}. "
        "If it is your own, import the module that registers it, or name that in plugins=."
    )


@contextmanager
def users_code(problem: str, advice: str = "") -> Iterator[None]:
    """Around a first try of a user's code, which may fail in any way."""
    try:
        yield
    except EsperError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise ConfigError(f"{problem} ({cause}). {advice}".strip()) from error

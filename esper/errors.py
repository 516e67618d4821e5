"""Faults that a user can mend. The commands print them without a traceback."""


class EsperError(Exception):
    """Something went wrong, and the message says what to do about it."""


class ConfigError(EsperError, ValueError):
    """A setting, or a file of settings, is not acceptable."""


def not_registered(key: str, name: str, known: list[str]) -> ConfigError:
    return ConfigError(
        f"{key} must be one of {', '.join(known)}; got {name!r}. "
        "If it is your own, import the module that registers it, or name that in plugins=."
    )

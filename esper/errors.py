"""Faults that a user can mend. The commands print them without a traceback."""


class EsperError(Exception):
    """Something went wrong, and the message says what to do about it."""


class ConfigError(EsperError, ValueError):
    """A setting, or a file of settings, is not acceptable."""

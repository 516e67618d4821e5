"""Turns the faults that a user can mend into a line or two and an exit code."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import OmegaConfBaseException

from esper.errors import EsperError
from esper.presets import unknown_option


@contextmanager
def short_errors() -> Iterator[None]:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, where it would print and exit
    try:
        yield
    except (EsperError, HydraException, OmegaConfBaseException) as error:
        sys.exit(f"error: {_explain(error)}")
    except OSError as error:
        if error.filename is None:
            raise
        sys.exit(f"error: Cannot use {error.filename}: {error.strerror}.")
    except KeyboardInterrupt:
        sys.exit(130)


@contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C, unless a launcher has its own plans for it."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _explain(error: BaseException) -> str:
    if isinstance(error, EsperError):
        return str(error)
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        return str(unknown_option(group, name, list(error.options)))
    lines = [str(fault).strip().partition("\n")[0] for fault in (error, error.__cause__) if fault]
    return "\n".join(lines)

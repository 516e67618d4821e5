"""This module turns the errors that a user can fix into a short message and an exit code."""

import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import OmegaConfBaseException

from esper.config.presets import unknown_option
from esper.errors import EsperError, legible


@contextmanager
def short_errors() -> Iterator[None]:
    """Exit with a short message, and no traceback, on an error that the user can fix."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, where it would print and exit
    if isinstance(sys.stdout, io.TextIOWrapper):  # for what Hydra and users' code print
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except (EsperError, HydraException, OmegaConfBaseException) as error:
        sys.exit(legible(f"error: {_explain(error)}"))
    except OSError as error:
        if error.filename is None:
            raise
        sys.exit(legible(f"error: Cannot use {error.filename}: {error.strerror}."))
    except KeyboardInterrupt:
        sys.exit(130)


@contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C, unless a launcher has installed its own handler."""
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
    # A first line that ends in a colon names a file, and the next line gives the error.
    texts = (str(each).strip().replace(":\n", ": ") for each in (error, error.__cause__) if each)
    return "\n".join(text.partition("\n")[0] for text in texts)

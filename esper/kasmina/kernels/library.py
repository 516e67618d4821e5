"""The compiled kernels, loaded by each process when it first needs them."""

import ctypes
from collections.abc import Callable
from functools import cache
from struct import Struct

from esper.errors import ConfigError
from esper.kasmina.kernels.build import BuildError, built_library


def why_unavailable() -> str | None:
    """Build and load the kernels once, and return why they cannot run, or None if they can."""
    library = _library()
    return library if isinstance(library, str) else None


@cache
def kernel(name: str) -> Callable[..., None]:
    """Return a caller for the C++ function of that name, which takes numbers and addresses."""
    library = _library()
    if isinstance(library, str):
        raise ConfigError(f"The fused kernels cannot run on this machine: {library}.")
    function, format_of = library[f"call_{name}"], library[f"format_{name}"]
    function.restype = format_of.restype = ctypes.c_char_p
    pack = Struct(format_of()).pack

    def call(*arguments: float) -> None:
        if reason := function(pack(*arguments)):
            raise RuntimeError(f"The kernel {name} failed: {reason.decode()}.")

    return call


@cache
def _library() -> ctypes.CDLL | str:
    try:
        return ctypes.CDLL(str(built_library()))
    except (BuildError, OSError, ValueError) as error:  # the last, from quotes in $CXXFLAGS
        return str(error).splitlines()[0]

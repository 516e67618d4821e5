"""This module compiles the C++ kernels into the user's cache, and loads them on first use."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from struct import Struct

import torch
from filelock import FileLock

from esper.errors import ConfigError
from esper.files import cache_folder

SOURCES = Path(__file__).with_name("cpp")
COMPILERS = ("c++", "g++", "clang++")
# Not -ffast-math, under which a NaN could vanish. -fopenmp-simd brings no threads and no library.
FLAGS = (
    "-std=c++17 -O2 -shared -fPIC -fvisibility=hidden -ffp-contract=fast -fno-math-errno "
    "-fopenmp-simd -Wno-psabi"
)
# Not -march=native, so that all machines of a kind round alike.
VECTOR_FLAGS = {
    "avx512": "-march=skylake-avx512 -mprefer-vector-width=256",
    "avx2": "-mavx2 -mfma -mtune=haswell",
}


def why_unavailable() -> str | None:
    """Build and load the kernels once, and return why they cannot run, or None if they can."""
    library = _library()
    return library if isinstance(library, str) else None


@cache
def kernel(name: str) -> Callable[..., None]:
    """Return a Python function that calls the compiled C++ kernel of that name."""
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


class BuildError(RuntimeError):
    """This error says in one line why the kernels could not be compiled."""


def instruction_set() -> str:
    """Return the SIMD instruction set that the kernels use: avx512, avx2, neon or generic."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return "neon"
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return capability if capability in VECTOR_FLAGS else "generic"


def built_library() -> Path:
    """Return the path of the compiled kernels, after compiling them if they are not cached.

    It honours $CXX and $CXXFLAGS. Of processes that start together, only one compiles.
    """
    compiler = _compiler()
    flags = f"{FLAGS} {VECTOR_FLAGS.get(instruction_set(), '')} {os.environ.get('CXXFLAGS', '')}"
    command = [*compiler, *shlex.split(flags)]
    sources = sorted(path for path in SOURCES.iterdir() if path.suffix in (".cpp", ".h"))
    system = platform.system(), platform.machine(), platform.libc_ver()
    key = command, _run([*compiler, "--version"]), system, [each.read_bytes() for each in sources]
    folder = cache_folder() / "kernels"
    library = (
        folder / f"{instruction_set()}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.so"
    )
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):  # the system frees it if its holder is killed
            if not library.exists():
                _compile(command, library)
    return library


def _compiler() -> list[str]:
    if named := shlex.split(os.environ.get("CXX", "")):
        if not shutil.which(named[0]):
            raise BuildError(f"$CXX is {named[0]}, and there is no such compiler")
        return named
    if found := next(filter(shutil.which, COMPILERS), None):
        return [found]
    raise BuildError(f"there is no C++ compiler ({', '.join(COMPILERS)} or $CXX)")


def _compile(command: list[str], library: Path) -> None:
    # In a folder of its own, since the compiler of a killed process may still be writing.
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        partial = Path(folder, library.name)
        _run([*command, str(SOURCES / "all.cpp"), "-o", str(partial)])
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(library)


def _run(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        reason = next((line for line in lines if "error" in line), lines[0])
        raise BuildError(f"{command[0]} failed: {reason}")
    return done.stdout

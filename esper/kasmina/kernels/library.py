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
# Under -ffast-math a NaN could vanish. -fopenmp-simd brings no threads and no library.
FLAGS = (
    "-std=c++17 -O2 -shared -fPIC -fvisibility=hidden -fno-fast-math -ffp-contract=fast "
    "-fno-math-errno -fopenmp-simd -Wno-psabi"
)
# Not -march=native, so that all machines of a kind round alike.
VECTOR_FLAGS = {
    "avx512": "-march=skylake-avx512 -mprefer-vector-width=256",
    "avx2": "-march=haswell",
}


def why_unavailable() -> str | None:
    """Build and load the kernels once, and return why they cannot run, or None if they can."""
    library = _library()
    return library if isinstance(library, str) else None


@cache
def kernel(name: str) -> tuple[Callable[[bytes], bytes | None], Callable[..., bytes]]:
    """Return the compiled kernel of that name, and a function that packs its arguments.

    The kernel returns None, or else the reason why it failed.
    """
    library = _library()
    if isinstance(library, str):
        raise ConfigError(f"The fused kernels cannot run on this machine: {library}.")
    function, format_of = library[f"call_{name}"], library[f"format_{name}"]
    function.restype = format_of.restype = ctypes.c_char_p
    return function, Struct(format_of()).pack


@cache
def thread_starter() -> int:
    """Return the address of the OpenMP function that starts PyTorch's threads, or 0 if none does.

    It is looked up through PyTorch's own library, so the kernels never bring a second thread pool.
    """
    start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return (start and ctypes.cast(start, ctypes.c_void_p).value) or 0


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

    It honours $CXX and $CXXFLAGS, but its own flags come last, since Conda's name an old processor.
    Of processes that start together, only one compiles.
    """
    compiler = _compiler()
    flags = f"{os.environ.get('CXXFLAGS', '')} {FLAGS} {VECTOR_FLAGS.get(instruction_set(), '')}"
    command = [*compiler, *shlex.split(flags)]
    sources = sorted(path for path in SOURCES.iterdir() if path.suffix in (".cpp", ".h"))
    system = platform.system(), platform.machine(), platform.libc_ver()
    key = command, _run([*compiler, "--version"]), system, [each.read_bytes() for each in sources]
    folder = cache_folder() / "kernels"
    library = (
        folder / f"{instruction_set()}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.so"
    )
    if not _is_intact(library):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):  # the system frees it if its holder is killed
            if not _is_intact(library):
                _compile(command, library)
    return library


def _is_intact(library: Path) -> bool:
    """Tell whether a library is as it was built. Loading a damaged one would kill the process."""
    try:
        return _checksum(library) == library.with_suffix(".sha256").read_bytes()
    except FileNotFoundError:
        return False


def _checksum(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()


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
        library.with_suffix(".sha256").write_bytes(_checksum(partial))
        partial.replace(library)


def _run(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        reason = next((line for line in lines if "error" in line), lines[0])
        raise BuildError(f"{command[0]} failed: {reason}")
    return done.stdout

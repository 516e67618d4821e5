import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from esper.errors import ConfigError
from esper.kasmina.kernels import library, why_unavailable
from esper.kasmina.kernels.library import built_library, instruction_set

# It notes each build in a log, and writes its output in two parts, with `middle` between them.
COMPILER = """#!/bin/sh
[ "$1" = --version ] && exit
for output; do :; done
echo built >> {log}
printf half > "$output"
{middle}
printf whole > "$output"
"""
BUILD = "from esper.kasmina.kernels.library import built_library; built_library()"
NATIVE_LANES = {"avx512": 16, "avx2": 8}.get(instruction_set(), 4)  # as every other test has it


@pytest.fixture
def unloaded(tmp_path, monkeypatch):
    """As in a new process on a new machine."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(library, "_library", library._library.__wrapped__)


@pytest.fixture
def compiler(unloaded, tmp_path, monkeypatch):
    def install(middle=""):
        path, log = tmp_path / "compiler", tmp_path / "log"
        path.write_text(COMPILER.format(log=log, middle=middle))
        path.chmod(0o755)
        monkeypatch.setenv("CXX", str(path))
        return lambda: len(log.read_text().splitlines())

    return install


def test_those_that_start_together_build_once(compiler):
    builds = compiler("sleep 0.2")
    with ThreadPoolExecutor(4) as pool:
        contents = list(pool.map(lambda _: built_library().read_text(), range(4)))
    assert contents == ["whole"] * 4 and builds() == 1


def test_other_flags_get_another_build(compiler, monkeypatch):
    builds, first = compiler(), built_library()
    assert built_library() == first
    monkeypatch.setenv("CXXFLAGS", "-DOTHER")
    assert built_library() != first and builds() == 2


@pytest.mark.parametrize("damage", [b"", b"wh", b"whale", None])
def test_a_damaged_library_is_built_again(compiler, damage):
    builds, path = compiler(), built_library()
    path.with_suffix(".sha256").unlink() if damage is None else path.write_bytes(damage)
    assert built_library().read_text() == "whole" and builds() == 2


@pytest.mark.skipif(instruction_set() not in library.VECTOR_FLAGS, reason="It has no wide vectors.")
def test_condas_flags_neither_narrow_the_vectors_nor_drop_nans(unloaded, tmp_path, monkeypatch):
    (sources := tmp_path / "sources").mkdir()
    (sources / "all.cpp").write_text(
        f'#include "{library.SOURCES / "simd.h"}"\n'
        f"static_assert(LANES == {NATIVE_LANES} && !__FINITE_MATH_ONLY__);\n"
    )
    monkeypatch.setattr(library, "SOURCES", sources)
    monkeypatch.setenv("CXXFLAGS", "-march=nocona -mtune=haswell -ffast-math")
    assert built_library().exists()


@pytest.mark.slow
def test_a_killed_build_does_not_harm_the_next(compiler):
    builds = compiler("kill -9 $PPID; exit")
    assert subprocess.run([sys.executable, "-c", BUILD], check=False).returncode == -signal.SIGKILL
    compiler()
    assert built_library().read_text() == "whole" and builds() == 2


def test_a_failed_build_is_one_line(compiler):
    compiler("printf 'In file a.h\\nb.h: error: no vectors\\nmore\\n' >&2; exit 1")
    assert why_unavailable().endswith("compiler failed: b.h: error: no vectors")


def test_a_cache_that_cannot_be_written_is_one_line(compiler, tmp_path):
    compiler()
    (tmp_path / "cache").touch()
    assert "Not a directory" in why_unavailable()


def test_a_missing_compiler_is_named(unloaded, tmp_path, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert why_unavailable().startswith("there is no C++ compiler")
    with pytest.raises(ConfigError, match=r"no C\+\+ compiler"):
        library.kernel.__wrapped__("gather_bytes")
    monkeypatch.setenv("CXX", "g++-99")
    assert "g++-99" in why_unavailable()


@pytest.mark.slow
@pytest.mark.parametrize("lanes", sorted({4, 8, 16} - {NATIVE_LANES}))
def test_the_other_vector_widths_agree_with_pytorch(lanes):
    tests = Path(__file__).with_name("test_against_pytorch.py")
    environment = os.environ | {"CXXFLAGS": f"-DESPER_LANES={lanes}"}
    subprocess.run([sys.executable, "-m", "pytest", "-q", tests], env=environment, check=True)

"""Install this clone in the environment that runs this script, as the Makefile does.

With no NVIDIA GPU, it takes PyTorch's CPU build if the package index offers one. That spares
4 GB of CUDA libraries.
"""

import argparse
import compileall
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
PIP = [sys.executable, "-m", "pip"]
EXTRAS = {"run": [], "dev": ["dev"], "all": list(PROJECT["optional-dependencies"])}


def cpu_build(name: str) -> str | None:
    """The newest that the index offers, as a requirement."""
    listing = subprocess.run([*PIP, "index", "versions", name], capture_output=True, text=True)
    newest = re.search(r"[\d.]+\+cpu\b", listing.stdout)
    return newest and f"{name}=={newest[0]}"


def plan(extras: list[str], torch: str | None, torchvision: str | None) -> list[list[str]]:
    """The arguments of each `pip install`, given the CPU builds that are on offer."""
    clone = ["--editable", f"{ROOT}[{','.join(extras)}]" if extras else str(ROOT)]
    if torch and torchvision:
        return [[torch, torchvision, *clone]]
    if torch and not extras:
        # A CUDA build of torchvision does not load beside it, and only downloads need torchvision.
        others = [each for each in PROJECT["dependencies"] if not each.startswith("torchvision")]
        return [[torch, *others], ["--no-deps", *clone]]
    return [["torchvision", *clone]]  # named first, so that it brings the torch that it fits


def install(extras: list[str]) -> None:
    free_to_choose = not shutil.which("nvidia-smi") and not find_spec("torchvision")
    builds = map(cpu_build, ("torch", "torchvision")) if free_to_choose else (None, None)
    for arguments in plan(extras, *builds):
        if code := subprocess.call([*PIP, "install", "--no-compile", *arguments]):
            sys.exit(code)
    # pip would compile on one core, and with the libraries' own tests and model zoos.
    unused = re.compile(r"[/\\](tests?|transformers[/\\]models)[/\\]")
    compileall.compile_dir(sysconfig.get_path("purelib"), rx=unused, quiet=2, workers=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("purpose", choices=EXTRAS, help="dev adds the tools, and all every extra")
    install(EXTRAS[parser.parse_args().purpose])

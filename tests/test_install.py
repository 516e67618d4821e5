"""What `make` installs, for each thing that a package index may offer."""

import sys

import pytest

from esper import EsperError
from esper.config import TaskConfig
from esper.tasks.registry import load_task
from scripts.install import plan

TORCH, TORCHVISION = "torch==2.13.0+cpu", "torchvision==0.28.0+cpu"


@pytest.mark.parametrize("extras", [[], ["dev"]])
def test_cpu_builds_are_taken_where_both_are_on_offer(extras):
    (arguments,) = plan(extras, TORCH, TORCHVISION)
    assert arguments[:2] == [TORCH, TORCHVISION]
    assert arguments[-1].endswith("[dev]") == bool(extras)


def test_a_cpu_torch_is_never_put_beside_a_cuda_torchvision():
    libraries, clone = plan([], TORCH, None)
    assert TORCH in libraries and "--no-deps" in clone
    assert not any(each.startswith("torchvision") for each in libraries)
    assert plan(["dev"], TORCH, None) == plan(["dev"], None, None)


@pytest.mark.parametrize(
    "task", [{"dataset": "cifar10"}, {"dataset": "torchvision", "name": "MNIST"}]
)
def test_without_torchvision_a_download_says_what_to_install(task, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(EsperError, match="Run: pip install torchvision"):
        load_task(TaskConfig(**task, data_dir=tmp_path))

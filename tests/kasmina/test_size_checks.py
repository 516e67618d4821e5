"""At any size, an export either answers as its model does or fails."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from esper.kasmina.saving.export import exported, exported_to_onnx
from tests.support import run_python

# A test of the sizes, then shapes that take the example's branch, and shapes that take the other.
BRANCHES = {
    "above": (lambda x: x.size(2) > 64, [(3, 64, 5)], [(3, 65, 5), (1, 300, 16)]),
    "below": (lambda x: x.size(2) < 5, [(1, 5, 3), (2, 99, 3)], [(2, 4, 16)]),
    "one size": (lambda x: x.size(2) == 100, [(2, 101, 4)], [(2, 100, 4)]),
    "area": (lambda x: x.size(2) * x.size(3) > 5000, [(2, 1000, 5)], [(2, 71, 71)]),
    "remainder": (lambda x: x.size(2) // 2 % 7 == 0, [(2, 27, 4)], [(2, 29, 4)]),
    "ratio": (lambda x: x.size(2) / x.size(3) >= 4, [(2, 39, 10)], [(2, 40, 10)]),
    "upsampled": (
        lambda x: F.interpolate(x, scale_factor=1.5).size(2) == 90,
        [(2, 61, 4)],
        [(2, 60, 4)],
    ),
    "sum": (lambda x: max(x.size(2) ** 2, 9) + x.size(3) + 1 > 2000, [(2, 44, 63)], [(2, 44, 64)]),
    "square": (lambda x: x.size(2) != x.size(3), [(2, 21, 21)], [(2, 21, 22)]),
    "batch": (lambda x: x.size(0) > 50, [(1, 9, 9), (50, 9, 9)], [(51, 16, 16)]),
    "one row": (lambda x: x.size(2) == 1, [(1, 2, 1)], [(2, 1, 16)]),
    "one example": (lambda x: x.size(0) == 1, [(3, 1, 9)], [(1, 16, 16)]),
    "no ONNX operator": (lambda x: round(x.size(2) / 3) == 40, [(3, 16, 9)], [(2, 120, 16)]),
}
any_format = pytest.mark.parametrize(
    "export", [exported, pytest.param(exported_to_onnx, marks=pytest.mark.slow)]
)


class Convolving(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.conv, self.function = nn.Conv2d(1, 2, 1), function

    def forward(self, x, *others):
        return self.function(self.conv(x), *others)


def maps(batch, height, width):
    return torch.randn(batch, 1, height, width)


def opened(export, model, example, tmp_path):
    """Return a function from the inputs to the first output."""
    (path := tmp_path / "model.pt2").write_bytes(content := export(model.eval(), example))
    if export is exported:
        return torch.export.load(path).module()
    import onnx
    import onnxruntime

    onnx.checker.check_model(content, full_check=True)
    session = onnxruntime.InferenceSession(content)
    names = [each.name for each in session.get_inputs()]
    return lambda *xs: torch.tensor(
        session.run(["output"], {name: x.numpy() for name, x in zip(names, xs, strict=True)})[0]
    )


def refused():
    return pytest.raises(Exception, match=r"exported only for|Expected input")


@any_format
@pytest.mark.parametrize("name", BRANCHES)
def test_a_size_that_takes_another_branch_is_refused(export, name, tmp_path):
    test, same, other = BRANCHES[name]
    model = Convolving(lambda x: -x if test(x) else x)
    run = opened(export, model, maps(2, 16, 16), tmp_path)
    for x in (maps(*shape) for shape in same):
        assert torch.allclose(run(x), model(x), atol=1e-5)
    for shape in other:
        with refused():
            run(maps(*shape))


@any_format
def test_sizes_that_were_traced_as_equal_must_be(export, tmp_path):
    model = Convolving(lambda x, y: x if x.size(0) == y.size(0) else -x)
    run = opened(export, model, (maps(2, 4, 4), maps(2, 4, 4)), tmp_path)
    x = maps(5, 4, 4)
    assert torch.allclose(run(x, x), model(x, x), atol=1e-5)
    with refused():
        run(x, maps(3, 4, 4))


@pytest.mark.slow
def test_onnx_refuses_sizes_that_its_conversion_took_as_fixed(tmp_path):
    model = Convolving(lambda x: F.adaptive_avg_pool2d(x, 2))
    run = opened(exported_to_onnx, model, maps(2, 16, 16), tmp_path)
    x = maps(3, 16, 16)
    assert torch.allclose(run(x), model(x), atol=1e-5)
    for x in (maps(2, 17, 17), maps(2, 32, 32), maps(2, 7, 45)):
        try:
            found = run(x)
        except Exception:
            continue
        assert torch.allclose(found, model(x), atol=1e-5)


@pytest.mark.slow
def test_onnxruntime_is_loaded_with_its_telemetry_off():
    program = """
import os, sys, torch
from esper.kasmina.saving.export import exported_to_onnx

def watch(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)

sys.addaudithook(watch)
exported_to_onnx(torch.nn.Linear(2, 2), torch.zeros(2, 2))
"""
    unset = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert run_python("-c", program, env=unset).stdout.strip() == "1"

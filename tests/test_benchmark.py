"""The benchmark's sides do the same work, and its verdicts follow its figures."""

import pkgutil
from collections import Counter

import pytest
import torch
from torch import nn

from experiments.benchmarks import bench, careful_loop
from experiments.benchmarks.careful_loop import Workload
from experiments.benchmarks.timing import cost, speed


def test_the_careful_loop_and_grow_take_as_many_steps_and_validate_as_often():
    counts = Counter()

    class Counting(Workload):
        def optimizer(self, parameters):
            optimizer = super().optimizer(parameters)
            optimizer.register_step_post_hook(lambda *_: counts.update(["steps"]))
            return optimizer

    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3))
    batch = torch.randn(6, 4), torch.arange(6) % 3
    work = Counting(model, [batch], [batch], steps=1).with_steps(3, 2)
    result = work.grow(policy="never", optimizer=work.optimizer)
    assert (counts.pop("steps"), len(result.history)) == (6, 3)

    model.register_forward_hook(lambda *_: counts.update([] if model.training else ["validations"]))
    careful_loop.train(model, work)
    assert counts == {"steps": 6, "validations": 1 + 3}


def test_a_verdict_goes_by_the_median_of_the_tries():
    pairs = [(1, 1), (6, 2), (2, 1)]
    assert [cost("", pairs, most).met for most in (1.9, 2, None)] == [False, True, None]
    assert [speed("", pairs, least).met for least in (2, 2.1)] == [True, False]


@pytest.mark.slow
def test_every_case_exists():
    pytest.importorskip("lightning")
    for modules in bench.MODULES.values():
        for case, module in modules.items():
            assert callable(pkgutil.resolve_name(f"experiments.benchmarks.{module}:{case}"))

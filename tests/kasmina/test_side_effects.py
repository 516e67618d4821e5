"""What Esper does so that it can run a user's code an extra time."""

import random
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import esper
from esper.kasmina.side_effects import (
    copy_of_batch,
    restoring_attributes,
    restoring_random_state,
)
from tests.api.own_loop import IMAGES, stack
from tests.support import same_state

SHARED = np.random.default_rng(0)


class Noisy(nn.Module):
    """Its output depends on how often it has run, in each of the usual ways."""

    def __init__(self):
        super().__init__()
        self.generator, self.calls = torch.Generator().manual_seed(0), 0
        self.helpers = {"noise": SimpleNamespace(sources=[np.random.default_rng(0)])}
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.count.data += 1
        shift = self.helpers["noise"].sources[0].random() + self.calls + self.count
        return x + 0.01 * (torch.randn(x.shape, generator=self.generator) + shift)


def test_a_copy_of_a_batch_leaves_out_the_data_set_that_it_is_a_slice_of():
    data = torch.zeros(100)
    batch = SimpleNamespace(inputs=data[:2], names=["a", "b"])
    copy = copy_of_batch(batch)
    copy.inputs += 1
    copy.names.pop()
    assert copy.inputs.untyped_storage().nbytes() == 8 and not data.any() and len(batch.names) == 2


def test_running_totals_of_every_usual_kind_are_restored():
    module = nn.BatchNorm1d(1)
    module.count, module.outputs, module.matrix = 1, defaultdict(list, val=[1]), np.zeros(2)
    outputs = module.outputs["val"]
    with restoring_attributes([module]):
        module(torch.randn(4, 1))
        module.count, module.new = 2, 0
        module.matrix += 1
        module.outputs["val"].append(2), module.outputs["test"].append(3)
    assert module.count == 1 and not hasattr(module, "new") and not module.matrix.any()
    assert module.outputs == {"val": [1]} and module.outputs["val"] is outputs
    assert module.num_batches_tracked == 0


def test_every_global_generator_is_restored():
    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    with restoring_random_state(torch.device("cpu")):
        first = draw()
    assert draw() == first


def test_the_generators_that_an_object_can_reach_are_restored():
    enclosed, old = random.Random(0), np.random.RandomState(0)

    class Draws:
        generator = torch.Generator()

        def __call__(self, old=old):
            own = torch.rand((), generator=self.generator).item()
            return own, enclosed.random(), old.rand(), SHARED.random()

    with restoring_random_state(torch.device("cpu"), [draw := Draws()]):
        first = draw()
    assert draw() == first


def test_attach_leaves_no_trace_in_a_model():
    def build():
        torch.manual_seed(0)
        return stack().insert(1, Noisy())

    plain, attached = build(), build()
    esper.attach(attached, IMAGES, policy="never", quiet=True).detach()
    assert torch.equal(plain(IMAGES), attached(IMAGES)) and same_state(plain, attached)


class Tapped(nn.Module):
    """It hooks a layer on its first call, and may build its head then too."""

    def __init__(self, has_head):
        super().__init__()
        self.body, self.is_hooked, self.taps = nn.Linear(2, 2), False, []
        self.head = nn.Linear(2, 2) if has_head else None

    def forward(self, x):
        if not self.is_hooked:
            self.body.register_forward_hook(lambda *args: self.taps.append(args[-1]))
            self.is_hooked, self.head = True, self.head or nn.Linear(2, 2)
        self.taps.clear()
        return self.head(self.body(x))


@pytest.mark.parametrize("has_head", [True, False])
def test_a_hook_that_the_first_call_installs_runs_once_afterwards(has_head):
    model, x = Tapped(has_head), torch.ones(1, 2)
    with restoring_attributes(model.modules()):
        model(x)
    model(x)
    assert len(model.taps) == 1


def test_a_hook_that_removes_itself_still_sees_the_first_true_call():
    layer, seen = nn.Linear(2, 2), []
    once = layer.register_forward_pre_hook(lambda _, args: seen.append(args[0]) or once.remove())
    with restoring_attributes([layer]):
        layer(torch.zeros(2))
    layer(first := torch.ones(2)), layer(torch.ones(2))
    assert seen[-1] is first

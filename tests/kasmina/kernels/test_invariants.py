import io
import pickle
from copy import deepcopy
from dataclasses import replace
from itertools import chain, islice

import pytest
import torch
from torch import nn
from torch.optim import SGD
from torch.utils.flop_counter import FlopCounterMode

from esper import TrainingConfig
from esper.kasmina.hosts import CNNHost, ConvBlock
from esper.kasmina.kernels.layout import in_lanes, is_fused
from esper.kasmina.kernels.modules import fuse, fused_blend
from esper.kasmina.seeds.cnn_blueprints import CNN_BLUEPRINTS
from esper.kasmina.seeds.seed import SampleGate, straight_through
from esper.leyline.actions import BlendStyle
from esper.tasks.optimizers import new_optimizer
from esper.tasks.registry import load_task
from tests.kasmina.kernels.compare import nodes_of, outcome
from tests.support import germinate, growing


@pytest.fixture(scope="module")
def task():
    config = replace(TrainingConfig.for_digits().task, shift=1, flip=True)
    return replace(load_task(config), fused=True)


def batches(task, count):
    return list(islice(chain.from_iterable(task.steps(0)), count))


def train(task, host, *others):
    optimizers = [new_optimizer("sgd", 0.05, 0.9, list(m.parameters())) for m in (host, *others)]
    for images, labels in batches(task, 4):
        task.objective.loss(host(images), labels).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return host.state_dict()


def grown():
    host = CNNHost(3, 5, [4, 6, 8], [3, 3, 1], [2, 1, 1])
    seeds = [blueprint(6) for blueprint in CNN_BLUEPRINTS.values()]
    host.blocks[1] = nn.Sequential(host.blocks[1], *seeds)
    return fuse(host)


def images(batch=16):
    return in_lanes(torch.randn(batch, 3, 6, 6))


def is_on_kernels(output):
    return "_conv_unitBackward" in nodes_of(output)


def test_a_fused_task_gives_the_same_examples(task):
    fused, plain = (
        [*batches(each, 3), *each.scoring("validation")]
        for each in (pickle.loads(pickle.dumps(task)), replace(task, fused=False))
    )
    assert all(is_fused(inputs) for inputs, _ in fused)
    assert not any(is_fused(inputs) for inputs, _ in plain)
    for found, expected in zip(zip(*fused, strict=True), zip(*plain, strict=True), strict=True):
        assert torch.equal(torch.cat(found), torch.cat(expected))


def test_a_host_of_the_users_own_gets_ordinary_batches(task):
    ((inputs, _),) = batches(replace(task, own_host=nn.Flatten), 1)
    assert inputs.is_contiguous()


@pytest.mark.parametrize("blueprint", CNN_BLUEPRINTS)
@pytest.mark.parametrize("style", [BlendStyle.GATED_GATE, BlendStyle.LINEAR_MULTIPLY])
def test_an_unseen_seed_full_of_nan_leaves_its_host_alone(task, blueprint, style):
    twin = task.build_host()
    host, seed, gate = deepcopy(twin), fuse(CNN_BLUEPRINTS[blueprint](16)), SampleGate(16)
    for parameter in seed.parameters():
        nn.init.constant_(parameter, torch.nan)

    def grow(_block, _inputs, h):
        return straight_through(h, fused_blend(style, h.detach(), seed(h.detach()), 1, gate))

    host.blocks[1].register_forward_hook(grow)
    torch.testing.assert_close(train(task, host, seed), train(task, twin), rtol=0, atol=0)


@pytest.mark.parametrize("batch", [20, 32])
def test_nothing_depends_on_alignment_or_on_what_lies_around_a_batch(batch):
    model, x, gradient = grown(), images(batch), torch.randn(batch, 5)
    shifted = torch.full((x.numel() + 2,), torch.nan).as_strided(x.shape, x.stride(), 1).copy_(x)
    first, second = (outcome(deepcopy(model), each, gradient) for each in (x, shifted))
    assert is_on_kernels(second["output"])
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_seed_that_grows_in_a_fused_host_runs_on_the_kernels(task):
    host = task.build_host()
    model = growing(host, host.sites, CNN_BLUEPRINTS)
    model.add_fossil(germinate("mid", "attention", style=BlendStyle.GATED_GATE))
    ((inputs, _),) = batches(task, 1)
    assert {"_squeeze_exciteBackward", "gated_blendBackward"} <= nodes_of(host(inputs))


def test_a_copy_runs_on_the_kernels_too():
    model, x = grown(), images()
    for copy in (deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert is_on_kernels(copy(x))
        assert torch.equal(copy(x), model(x))


def test_an_export_holds_no_operator_of_ours():
    model, x, file = grown().eval(), images(), io.BytesIO()
    program = torch.export.export(model, (x,))
    torch.export.save(program, file)
    assert "esper" not in program.graph_module.code
    torch.testing.assert_close(program.module()(x), model(x), rtol=1e-4, atol=1e-5)


def test_a_compiled_graph_holds_no_operator_of_ours():
    graphs = []

    def note(graph, _inputs):
        graphs.append(graph.code)
        return graph

    torch.compile(fuse(ConvBlock(3, 4, 3, 2, True)), backend=note, fullgraph=True)(images())
    assert "conv2d" in graphs[0] and "esper" not in graphs[0]


def test_flops_are_counted_as_ever():
    model, x, counts = grown(), images(), []
    for each in (x, x.contiguous()):
        with FlopCounterMode(display=False) as counter:
            model(each)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_what_the_kernels_do_not_serve_runs_on_pytorch():
    block, x = ConvBlock(3, 4, 3, 2, True), images()
    assert not is_on_kernels(block(x))
    fuse(block)
    assert is_on_kernels(block(x))
    assert not is_on_kernels(block(x.contiguous(memory_format=torch.channels_last)))
    assert not is_on_kernels(block(images(batch=3)))
    assert not is_on_kernels(deepcopy(block).double()(x.double()))
    for kernel, width, side in [(3, 257, 1), (1, 128, 9)]:
        wide = fuse(ConvBlock(width, width, kernel, 1, True))
        assert not is_on_kernels(wide(in_lanes(torch.randn(16, width, side, side))))
    with torch.autocast("cpu"):
        assert not is_on_kernels(block(x))
    block.conv.register_forward_hook(lambda *_: None)
    assert not is_on_kernels(block(x))


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_our_sgd_is_pytorchs(scaled, momentum):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), torch.randn(5, 3)

    def trained(new):
        parameters = list(deepcopy(model).parameters())
        optimizer = deepcopy(new(parameters))
        parameters = optimizer.param_groups[0]["params"]
        scaler = torch.amp.GradScaler("cpu", enabled=scaled)
        for step in range(4):
            optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
            overflow = torch.inf if scaled and step == 2 else 1
            scaler.scale(
                sum((x.sum() * p).square().sum() for p in parameters) * overflow
            ).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            optimizer.load_state_dict(optimizer.state_dict())
        return parameters

    ours = trained(lambda parameters: new_optimizer("sgd", 0.1, momentum, parameters))
    theirs = trained(lambda parameters: SGD(parameters, 0.1, momentum, fused=True))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

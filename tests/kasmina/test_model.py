import pytest
import torch
import torch.nn.functional as F
from torch import nn

from esper import BlueprintRegistry, ConfigError
from esper.config import preset
from esper.kasmina.hosts.layers import max_pool
from esper.kasmina.model import count_params
from esper.kasmina.seeds.cnn_blueprints import CNN_BLUEPRINTS
from esper.kasmina.seeds.seed import SampleGate, blend
from esper.leyline.actions import BlendStyle
from esper.leyline.slots import SlotSite
from esper.tasks.images.data import Images
from esper.tasks.images.task import image_task
from tests.support import SPACE, germinate, growing, pass_steps, some_digits, tiny_model


@pytest.fixture
def grown():
    model = tiny_model()
    for slot, style in zip(SPACE.slots, list(BlendStyle)[1:], strict=True):
        model.act(germinate(slot, style=style, alpha_target=0.7))
    pass_steps(model, 4)
    model.host.eval()
    return model


@pytest.mark.parametrize("style", BlendStyle)
def test_each_style_follows_its_formula_and_is_the_identity_at_zero(style):
    h, s, gate = torch.randn(4, 3, 2, 2), torch.randn(4, 3, 2, 2), SampleGate(3)
    nn.init.normal_(gate.score.weight)
    expected = {
        BlendStyle.LINEAR_MULTIPLY: h * (1 + 0.7 * torch.tanh(s - h)),
        BlendStyle.GATED_GATE: h + 0.7 * gate(h) * (s - h),
    }.get(style, h + 0.7 * (s - h))
    assert torch.allclose(blend(style, h, s, 0.7, gate), expected, atol=1e-6)
    assert torch.equal(blend(style, h, s, 0.0, gate), h)
    assert gate(h).flatten().unique().numel() == len(h)


@pytest.mark.parametrize("slot", SPACE.slots)
def test_segments_compose_to_forward(grown, slot):
    images, _ = some_digits()
    features = grown.host.forward_to_segment(slot, images)
    assert torch.equal(grown.host.forward_from_segment(slot, features), grown.host(images))


def test_an_ablation_from_the_prefix_equals_forcing_alpha_and_changes_nothing(grown):
    images, _ = some_digits()
    before = grown.reports()
    whole, *ablated = grown.forward_with_ablations(images, SPACE.slots)
    for slot, output in zip(SPACE.slots, ablated, strict=True):
        with grown.without(slot):
            assert torch.equal(grown.host(images), output)
        assert not torch.equal(output, whole)
    assert grown.reports() == before
    assert torch.equal(grown.host(images), whole)


def test_any_module_takes_any_number_of_slots_and_keeps_its_keys():
    host = nn.Sequential(*(nn.Conv2d(2, 2, 1) for _ in range(5))).eval()
    images, keys = torch.randn(3, 2, 4, 4), list(host.state_dict())
    plain = host(images)
    sites = {f"slot{n}": SlotSite(str(n), 2) for n in range(5)}
    model = growing(host, sites, CNN_BLUEPRINTS)
    model.act(germinate("slot3", "norm"))
    pass_steps(model, 4)
    whole, ablated = model.forward_with_ablations(images, ["slot3"])
    reports = model.reports()
    assert torch.equal(ablated, plain) and not torch.equal(whole, plain)
    assert list(reports) == list(sites) and set(keys) < set(host.state_dict())
    assert reports["slot3"].metrics.seed_param_count == 4
    assert reports["slot3"].metrics.host_param_count == 30


def test_germinating_leaves_the_global_random_stream_alone():
    model, state = tiny_model(), torch.get_rng_state()
    model.act(germinate(style=BlendStyle.GATED_GATE))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("side", [8, 7])
def test_pooling_without_gradients_gives_the_same_values(side):
    features = torch.randn(2, 8, side, side).to(memory_format=torch.channels_last)
    with torch.no_grad():
        assert torch.equal(max_pool(features), F.max_pool2d(features, 2))


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("cifar10", 70_486),
        ("cifar10_seeds", 6418),
        ("cifar10_blind", 1106),
        ("cifar10_deep", 99_922),
    ],
)
def test_the_cifar_hosts_have_their_documented_sizes(name, params):
    images = Images(torch.zeros(2, 32, 32, 3, dtype=torch.uint8), torch.zeros(2))
    config = preset(name).task
    host = image_task(config, images, images, images, tuple("0123456789")).build_host()
    assert count_params(host) == params
    assert host(torch.randn(2, 3, 32, 32)).shape == (2, 10)


def test_the_registry_refuses_a_built_in_name_and_an_unknown_topology():
    with pytest.raises(ConfigError, match="'norm' is a built-in"):
        BlueprintRegistry.register("norm")(nn.BatchNorm2d)
    with pytest.raises(ConfigError, match="topology must be one of cnn"):
        BlueprintRegistry.blueprints("graph")


@pytest.mark.parametrize("size", [(4, 4), (8, 12), (3, 5), (1, 1)])
def test_grid_dense_starts_as_the_identity_and_reads_the_means_of_its_cells(size):
    seed, h = CNN_BLUEPRINTS["grid_dense"](6), torch.randn(5, 6, *size)
    read = []
    seed.dense.register_forward_pre_hook(lambda _, inputs: read.extend(inputs))
    assert torch.equal(seed(h), h) and read[0].isfinite().all()
    if size[0] % 4 == 0:
        means = nn.functional.adaptive_avg_pool2d(h, 4).permute(0, 2, 3, 1)
        assert torch.allclose(read[0], means.flatten(1), atol=1e-6)

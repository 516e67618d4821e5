"""What a host and its seeds are charged, against what real runs do."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

import esper
from esper import BlueprintRegistry, ConfigError
from esper.kasmina.analysis.flops import count_flops
from esper.kasmina.analysis.record import analyse
from esper.kasmina.seeds.registry import blueprints_for
from esper.seeding import seeded
from tests.support import germinate, write_recipe

BATCH = 32


class LowRank(nn.Module):
    """A LoRA that is merged into its weight at each forward pass."""

    def __init__(self, outputs, inputs, rank=32):
        super().__init__()
        self.up = nn.Parameter(torch.zeros(outputs, rank))
        self.down = nn.Parameter(torch.randn(rank, inputs) / inputs)

    def forward(self, weight):
        return weight + self.up @ self.down


def merged(layer):
    return parametrize.register_parametrization(layer, "weight", LowRank(*layer.weight.shape))


class CastsItself(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu"):
            return super().forward(x).float()


class Neighbours(nn.Module):
    """Each example reads all the others of its batch."""

    def forward(self, h):
        return (h @ h.T).softmax(1) @ h


@seeded(0)
def mlp(wrap=lambda layer: layer, widths=(64, 64)):
    first, second = widths
    layers = [wrap(nn.Linear(16, first)), nn.ReLU(), wrap(nn.Linear(first, second)), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(second, 3))


def costs_of(model, batch_size=BATCH, blueprints=None):
    example = torch.ones(batch_size, 16).cumsum(0)
    analysis = analyse(model, example, ["1", "3"])
    return analysis.costs(blueprints or blueprints_for(analysis.sites))


@pytest.mark.parametrize("batch_size", [1, 2, 7, 256])
@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        merged,
        CastsItself,
        lambda layer: nn.Sequential(layer, Neighbours()),
    ],
)
def test_an_example_costs_its_share_of_a_real_batch(wrap, batch_size):
    model = mlp(wrap).eval()
    charged = costs_of(model, batch_size).reference
    real = count_flops(model, torch.ones(batch_size, 16), batch_size)
    assert charged.training == pytest.approx(real.training, rel=0.01)
    assert charged.inference == pytest.approx(real.inference, rel=0.01)


def test_a_seeds_work_on_weights_is_spread_too():
    def plain(width):
        return nn.Linear(width, width)

    blueprints = {
        "plain": plain,
        "normed": lambda width: parametrizations.weight_norm(plain(width)),
    }
    prices = costs_of(mlp(), 256, blueprints).prices["late"]
    assert prices["plain"] < prices["normed"] < 1.01 * prices["plain"]


def test_examples_of_other_lengths_are_not_taken_for_work_on_weights():
    class Skips(nn.Sequential):
        def forward(self, x):
            self[0](x.repeat_interleave((5 - x[:, 0]).clamp(min=0).long(), 0))  # 4, 3, 2, 1 rows
            return super().forward(x)

    model = Skips(*mlp())
    assert costs_of(model).reference == costs_of(model, 2).reference


@pytest.mark.parametrize("build", [mlp, partial(mlp, CastsItself)])
def test_a_callers_autocast_changes_no_cost_and_loses_no_gradient(build):
    model, x = build(), torch.ones(BATCH, 16)

    def measure(blueprints):
        return analyse(model, x, ["1", "3"]).costs(blueprints)

    outside = measure({"new": lambda width: nn.Linear(width, width)})
    with torch.autocast("cpu"):
        inside = measure({"new": lambda width: nn.Linear(width, width)})
        assert (inside.reference, inside.prices) == (outside.reference, outside.prices)
        assert inside.candidates == outside.candidates
        with torch.no_grad():  # a weight that autocast had stored would miss this
            for parameter in model.parameters():
                parameter.zero_()
        output = model(x)
    output.sum().backward()
    assert not output.any() and all(each.grad is not None for each in model.parameters())


def test_a_reported_ratio_of_compute_is_the_one_that_ran(tmp_path):
    """A loop that trains the same model twice, under PyTorch's own counter."""
    recipe = write_recipe(tmp_path / "recipe.yaml", germinate("late", "large"))
    x = torch.randn(BATCH, 16, generator=torch.Generator().manual_seed(0))

    def run(policy):
        model = mlp(merged, (256, 256))
        controller = esper.attach(model, x, policy=policy, slots=["3"], quiet=True)
        controller.after_validation(lambda: 1.0)
        ran = 0
        for _ in range(4):
            with FlopCounterMode(display=False) as counter:
                (loss := model.train()(x).square().mean()).backward()
            ran += counter.get_total_flops()
            controller.after_batch(loss)
            record = controller.after_validation(lambda: 1.0)
        return ran, record

    with registered("large", lambda width: nn.Linear(width, width)):
        (grown, record), (ungrown, _) = run(recipe), run("never")
    assert grown > 1.4 * ungrown
    assert record.train_flops / record.twin_flops == pytest.approx(grown / ungrown, rel=0.03)


def test_a_grown_model_and_its_twin_run_the_same_compute(tmp_path):
    recipe = write_recipe(tmp_path / "recipe.yaml", germinate("late", "large"))
    with seeded(0):
        data = TensorDataset(torch.randn(8 * BATCH, 16), torch.randint(3, (8 * BATCH,)))
    train, validation = DataLoader(data, BATCH), [data[:4]]
    options = {"slots": ["3"], "episode_length": 4, "batches_per_step": 16, "budget": "compute"}
    options |= {"optimizer": partial(torch.optim.SGD, lr=0.01), "quiet": True}

    def ran(policy):
        with FlopCounterMode(display=False) as counter:
            result = esper.grow(
                mlp(merged, (256, 256)), train, validation, policy=policy, **options
            )
        return counter.get_total_flops(), result.history[-1]

    with registered("large", lambda width: nn.Linear(width, width)):
        (grown, record), (ungrown, _) = ran(recipe), ran("never")
    assert record.seeds and record.train_flops == pytest.approx(record.twin_flops, rel=0.02)
    assert grown == pytest.approx(ungrown, rel=0.06)


@contextmanager
def registered(name, blueprint):
    BlueprintRegistry.register(name, "mlp")(blueprint)
    try:
        yield
    finally:
        BlueprintRegistry.unregister(name, "mlp")


def attached(widths, policy="never"):
    model = mlp(widths=widths)
    controller = esper.attach(model, torch.ones(4, 16), policy=policy, slots=["1", "3"], quiet=True)
    controller.after_validation(lambda: 1.0)
    return controller._inner


@pytest.mark.parametrize(
    ("blueprint", "cause"),
    [
        (lambda width: nn.Lineer(width, width), "AttributeError"),
        (lambda width: nn.Linear(width + 1, width), "cannot be multiplied"),
        (lambda width: nn.Linear(width, 2 * width), "must keep the shape"),
    ],
)
def test_a_buggy_blueprint_is_an_error_that_names_it_and_its_slot(blueprint, cause):
    error = pytest.raises(ConfigError, match=f"blueprint mine fails in slot mid.*{cause}")
    with registered("mine", blueprint), error:
        attached((64, 64))


@pytest.mark.parametrize(("widths", "misfits"), [((6, 8), ["mid"]), ((6, 10), ["mid", "late"])])
def test_a_blueprint_that_does_not_fit_a_width_is_barred_there_with_a_warning(widths, misfits):
    with registered("mine", partial(nn.GroupNorm, 4)), pytest.warns() as warned:
        controller = attached(widths)
    assert [str(each.message).split(",")[0] for each in warned] == [
        f"The blueprint mine fails in slot {slot}" for slot in misfits
    ]
    masks = controller.masks(controller.states[-1])
    for slot in ("mid", "late"):
        assert masks.allows(germinate(slot, "mine")) == (slot not in misfits)


def test_a_blueprint_that_lacks_a_setting_does_not_stop_a_run_that_never_grows_it():
    warning = pytest.warns(match="missing a required argument: 'groups'")
    with registered("mine", lambda width, groups: nn.GroupNorm(groups, width)), warning:
        attached((8, 8))

"""Episodes on `meta`, where a tensor on the wrong device or a hidden wait is an error."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from esper.leyline.actions import BlendStyle
from esper.seeding import RngSeeds
from esper.simic.scenario import load_scenario
from esper.tamiyo.recipes import ScriptedTamiyo
from esper.tolaria.episode import Episode
from esper.tolaria.setup import EpisodeSpec
from tests.support import (
    UsersNet,
    act,
    episode_on_loaders,
    germinate,
    text_task,
    tiny_config,
    write_recipe,
)

META = torch.device("meta")


class Waits(TorchDispatchMode):
    """Counts what would wait for a GPU. A read gets ones, since there are no values to read."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is torch.ops.aten._to_copy.default and "device" in kwargs:
            if args[0].is_meta and kwargs["device"] != META:
                self.count += 1
                return torch.ones(args[0].shape, dtype=args[0].dtype)
            self.count += kwargs["device"] == META and not kwargs.get("non_blocking")
        return operator(*args, **kwargs)


@pytest.fixture(autouse=True)
def _no_tensor_from_python_numbers(monkeypatch):
    """On a GPU that is a copy that waits. Here it passes by the dispatcher."""
    make = torch.tensor

    def on_the_cpu_only(*args, device=None, **options):
        assert device in (None, "cpu")
        return make(*args, **options)

    monkeypatch.setattr(torch, "tensor", on_the_cpu_only)


def waits_by_step(new_episode):
    with Waits() as waits:
        episode, counts = new_episode(), []
        while not episode.done:
            waits.count = 0
            episode.step()
            counts.append(waits.count)
        assert episode.trace().device == "meta"
    return counts


def on_meta(recipe, **changes):
    config = tiny_config(**changes, budget="batches")  # so that every step trains
    config.hardware.kernels = "torch"
    setup = load_scenario(config).setup.to(META)
    return Episode(setup, EpisodeSpec(RngSeeds(0, 0), partial(ScriptedTamiyo, recipe)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["images", "text"])
def test_an_episode_waits_as_often_with_more_batches_and_more_validation(corpus, kind):
    wide = "conv_heavy" if kind == "images" else "mlp"
    recipe = {
        0: germinate("late", wide, style=BlendStyle.GATED_GATE),
        1: germinate("mid", "attention", style=BlendStyle.LINEAR_MULTIPLY),
        2: germinate("early", "norm"),
        3: act("PRUNE"),
    }
    task = text_task(corpus) if kind == "text" else {"flip": True, "shift": 1}
    few, many = (
        waits_by_step(partial(on_meta, recipe, max_epochs=5, task=task | more))
        for more in ({"batches_per_step": 1}, {"batches_per_step": 2, "step_val_size": 200})
    )
    assert few == many and few[-1] == 4  # the scores, the loss, and the seeds' two norms


def test_nor_does_grow_wait_on_every_batch_of_a_regression(tmp_path):
    recipe = write_recipe(tmp_path / "recipe.yaml", germinate("late"))

    def episode(count):
        batches = [(torch.rand(4, 1, 8, 8), torch.rand(4, 10))] * count
        model = UsersNet().to(META)
        return episode_on_loaders(model, (batches, batches), recipe, 3, count, loss=F.mse_loss)

    assert waits_by_step(partial(episode, 1)) == waits_by_step(partial(episode, 3))


@pytest.mark.parametrize("deterministic", [True, False])
def test_kernels_are_deterministic_within_an_episode_on_a_device(deterministic):
    seen = set()
    with Waits():
        episode = on_meta({}, hardware={"deterministic": deterministic})
        episode.model.host.register_forward_pre_hook(
            lambda *_: seen.add(torch.are_deterministic_algorithms_enabled())
        )
        episode.step()
    assert seen == {deterministic} and not torch.are_deterministic_algorithms_enabled()

"""A trained body under a new head, and optimizers that go by name."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import esper
from esper import ConfigError
from tests.api.own_loop import IMAGES, LABELS, stack
from tests.support import germinate, write_recipe

BATCHES = [(IMAGES, LABELS)]


def grow(model, **options):
    usual = {"policy": "never", "episode_length": 1, "batches_per_step": 1, "quiet": True}
    usual |= {"budget": "batches", "restore_best": False}
    return esper.grow(model, BATCHES, BATCHES, **usual | options).model.host


def under_a_new_head(model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for _ in range(20):
        F.cross_entropy(model(IMAGES), LABELS).backward()
        optimizer.step()
        optimizer.zero_grad()
    model[-1].reset_parameters()
    return model


def moves(before, after):
    """By name. AdamW's first step moves a weight by about its rate."""
    found = dict(after.named_parameters())
    return {name: (found[name] - old).abs().max().item() for name, old in before.named_parameters()}


def test_what_was_frozen_stays_frozen_while_a_seed_grows_on_it(tmp_path):
    model = under_a_new_head(stack())
    model[1][1] = nn.BatchNorm2d(4, affine=False)
    frozen = copy.deepcopy(model[:3].requires_grad_(False).state_dict())
    recipe = write_recipe(tmp_path / "recipe.yaml", germinate("mid"))
    grown = grow(model, policy=recipe, episode_length=4)
    assert all(torch.equal(grown.state_dict()[key], value) for key, value in frozen.items())
    learning = {name for name, each in grown.named_parameters() if each.requires_grad}
    assert learning.isdisjoint(frozen) and any("esper" in name for name in learning)
    assert not torch.equal(grown[4].weight, model[4].weight)


def test_an_optimizer_builds_groups_by_name():
    def optimizer(parameters):
        named = dict(parameters.named_parameters())
        assert (
            list(map(id, parameters)) == list(map(id, named.values())) and "0.0.bias" not in named
        )
        head = [named.pop("4.weight")]
        return torch.optim.SGD([{"params": head, "lr": 0.1}, {"params": named.values()}], lr=0)

    model = stack()
    model[0][0].bias.requires_grad_(False)
    moved = moves(model, grow(model, optimizer=optimizer))
    assert [name for name, move in moved.items() if move] == ["4.weight"]


@pytest.mark.parametrize("argument", ["optimizer", "seed_optimizer"])
def test_an_optimizer_of_other_parameters_is_refused(argument, tmp_path):
    model, recipe = stack(), write_recipe(tmp_path / "recipe.yaml", germinate("mid"))
    with pytest.raises(ConfigError, match="14 parameters that it was not handed"):
        grow(model, policy=recipe, **{argument: lambda _: torch.optim.SGD(model.parameters())})
    with pytest.raises(ConfigError, match="must return one; got NoneType"):
        grow(model, policy=recipe, **{argument: lambda _: None})

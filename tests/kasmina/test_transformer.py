import pytest
import torch
import torch.nn.functional as F
from torch import nn

from esper import ConfigError, TrainingConfig
from esper.kasmina.hosts import TransformerHost
from esper.kasmina.seeds.dense_blueprints import TRANSFORMER_BLUEPRINTS
from esper.leyline.actions import BlendStyle
from esper.leyline.slots import SLOT_ORDER
from esper.simic.scenario import load_scenario
from tests.support import germinate, growing, pass_steps, seed_parameters, text_task, tiny_config


def grown(blueprint, style=BlendStyle.LINEAR_ADD, slots=SLOT_ORDER):
    host = TransformerHost(vocab_size=20, context=10, width=12, depth=3, heads=2)
    model = growing(host, host.sites, TRANSFORMER_BLUEPRINTS)
    for slot in slots:
        model.act(germinate(slot, blueprint, style=style, alpha_target=0.7))
    pass_steps(model, 4)
    return model


def awake(model):
    """Seeds and gates start at zero, where they could not show a leak."""
    for parameter in seed_parameters(model):
        nn.init.normal_(parameter, std=0.5)
    return model


@pytest.mark.parametrize("style", BlendStyle)
@pytest.mark.parametrize("blueprint", TRANSFORMER_BLUEPRINTS)
def test_no_token_sees_a_later_one_or_another_sequence(blueprint, style):
    model, tokens = awake(grown(blueprint, style)), torch.randint(20, (2, 10))
    changed = tokens.clone()
    changed[0, 6:] = (changed[0, 6:] + 1) % 20
    for training in (True, False):
        before, after = model.host.train(training)(tokens), model.host(changed)
        assert torch.equal(before[0, :6], after[0, :6]) and torch.equal(before[1], after[1])
        assert not torch.allclose(before[0, 6], after[0, 6])
    with model.without("mid"):
        assert not torch.allclose(model.host(tokens), before)


@pytest.mark.parametrize("slot", SLOT_ORDER)
def test_segments_compose_to_forward(slot):
    model, tokens = awake(grown("attention")), torch.randint(20, (2, 7))
    features = model.host.forward_to_segment(slot, tokens)
    assert torch.equal(model.host.forward_from_segment(slot, features), model.host(tokens))


def test_the_embedding_is_also_the_output_layer():
    host = grown("norm", slots=()).host
    host(torch.zeros(1, 3, dtype=torch.long))[..., 19].sum().backward()
    assert host.tokens.weight.grad[19].any() and not host.tokens.weight.grad[5].any()


@pytest.mark.parametrize("blueprint", TRANSFORMER_BLUEPRINTS)
def test_every_blueprint_lowers_the_loss_of_a_frozen_host(blueprint):
    model, tokens = grown(blueprint, slots=["mid"]), torch.randint(20, (2, 11))
    optimizer, losses = torch.optim.Adam(seed_parameters(model), 0.03), []
    for _ in range(12):
        loss = F.cross_entropy(model.host(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.02


def test_a_width_that_the_heads_do_not_divide_is_refused_by_name(corpus):
    with pytest.raises(ConfigError, match=r"task.host.heads \(3\) must divide task.host.width \(8"):
        load_scenario(tiny_config(task=text_task(corpus, host={"heads": 3})))


def test_the_large_task_has_the_size_for_a_gpu():
    task = TrainingConfig.from_dict({"task": "tinystories_large"}).task
    assert (task.host.depth, task.host.heads, task.host.width, task.context) == (6, 6, 384, 256)

"""A loop of one's own stops and goes on, and its optimizer never steps a seed."""

import copy
import io
from functools import partial

import pytest
import torch

import esper
from esper import ConfigError
from esper.tamiyo.policy import SHIPPED
from esper.tamiyo.policy_file import read_policy, save_policy
from tests.api.own_loop import IMAGES, Loop, stack, three_seeds
from tests.support import germinate, same_state, write_recipe


def checkpoint(loop):
    state = {"model": loop.model.state_dict(), "controller": loop.controller.state_dict()}
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def eager_pretrained(folder):
    """As it ships, the policy sees nothing worth growing in so short a loop."""
    saved = read_policy(SHIPPED["pretrained"])
    saved.network.gain.bias.data += 1
    save_policy(saved.network, saved.fit, folder)
    return folder / "policy.pt"


def resumed(saved, policy, order="attach, model, controller", **options):
    model = stack()
    for part in order.split(", "):
        if part == "attach":
            loop = Loop(model, policy, start=False, seed=99, **options)
        elif part == "controller":
            loop.controller.load_state_dict(saved["controller"])
        elif part == "model":
            esper.load_state_dict(model, saved["model"])
        else:
            model.load_state_dict(saved["model"])
    return loop


@pytest.mark.slow
@pytest.mark.parametrize(
    "order",
    [
        "attach, model, controller",
        "model, attach, controller",
        "attach, controller, model",
        "attach, controller, plainly",
    ],
)
@pytest.mark.parametrize("policy", ["random", "heuristic", "pretrained", "recipe"])
def test_a_resumed_loop_is_the_loop_that_never_stopped(tmp_path, policy, order):
    written = {"recipe": three_seeds, "pretrained": eager_pretrained}
    policy = written[policy](tmp_path) if policy in written else policy
    calm = Loop(stack(), policy, max_params=4500).run(5)
    calm.batch()
    saved = checkpoint(calm)
    other = resumed(saved, policy, order, max_params=4500)
    first, second = (loop.run(7).controller.result() for loop in (calm, other))
    assert first.history == second.history and any(record.seeds for record in first.history[6:])
    assert same_state(calm.model, other.model)


def test_a_resumed_loop_knows_the_model_that_was_validated(tmp_path):
    calm = Loop(stack(), recipe := three_seeds(tmp_path)).run(5)
    other = resumed(checkpoint(calm), recipe)
    assert same_state(calm.controller.result().model, other.controller.result().model)


def test_a_loop_goes_back_to_its_own_earlier_state():
    loop = Loop(stack(), "random").run(3)
    model, controller = copy.deepcopy(loop.model.state_dict()), loop.controller.state_dict()
    first = loop.run(6).controller.result()
    esper.load_state_dict(loop.model, model)
    loop.controller.load_state_dict(controller)
    second = loop.run(6).controller.result()
    assert first.history == second.history and same_state(first.model, second.model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "never"}, "another policy: at step 0"),
        ({"episode_length": 9}, "episode_length=12; attach was given 9"),
        ({"slots": ["0"]}, "slots="),
        ({"max_params": 9000}, "max_params=9000"),
    ],
)
def test_a_state_from_another_set_up_is_refused_and_changes_nothing(tmp_path, options, message):
    saved = checkpoint(Loop(stack(), three_seeds(tmp_path)).run(2))
    loop = Loop(stack(), **{"policy": "random", "start": False} | options)
    with pytest.raises(ConfigError, match=message):
        loop.controller.load_state_dict(saved["controller"])
    with pytest.raises(ConfigError, match="not what a controller's state_dict"):
        loop.controller.load_state_dict(saved["model"])
    assert list(loop.model.state_dict()) == list(stack().state_dict())


def test_earlier_weights_can_be_loaded_to_keep_but_not_to_grow_on(tmp_path):
    loop = Loop(stack(), three_seeds(tmp_path)).run(2)
    best = loop.controller.result().model
    esper.load_state_dict(loop.run(4).model, best.state_dict())
    assert torch.equal(loop.model.eval()(IMAGES), best(IMAGES))
    assert same_state(loop.controller.result().model, best)
    with pytest.raises(ConfigError, match="load the controller's state_dict"):
        loop.batch()


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("order", [("unscale", "seeds", "host"), ("unscale", "host", "seeds")])
def test_an_optimizer_that_is_built_after_growth_steps_no_seed(tmp_path, order, scaled):
    def trained(rebuild):
        torch.manual_seed(0)
        scaler = torch.amp.GradScaler("cpu") if scaled else None
        loop = Loop(stack(), three_seeds(tmp_path), scaler=scaler, seed_optimizer=torch.optim.SGD)
        loop.run(3).order = order
        if rebuild:
            loop.optimizer = torch.optim.SGD(loop.model.parameters(), 0.02)
        return loop.run(2)

    early, late = trained(rebuild=False), trained(rebuild=True)
    assert same_state(early.model, late.model)
    assert len(late.optimizer.param_groups[0]["params"]) > len(
        early.optimizer.param_groups[0]["params"]
    )


def test_clipping_after_unscaling_meets_no_scaled_gradient(tmp_path):
    def trained(scaler):
        torch.manual_seed(0)
        loop = Loop(stack(), three_seeds(tmp_path), scaler=scaler)
        loop.order = "unscale", "clip", "seeds", "host"
        return loop.run(4).model.eval()(IMAGES)

    assert torch.equal(trained(torch.amp.GradScaler("cpu")), trained(None))


def test_the_seeds_optimizers_follow_a_model_that_changes_precision(tmp_path):
    loop = Loop(stack(), three_seeds(tmp_path)).run(3)
    before = loop.controller.result().history[-1].val_loss
    loop.model.double()
    assert loop.run(3).controller.result().history[-1].val_loss < before


def test_a_result_after_loading_the_same_seeds_at_another_alpha_has_that_alpha(tmp_path):
    loop = Loop(stack(), write_recipe(tmp_path / "r.yaml", germinate("late", tempo=8))).run(3)
    best = loop.controller.result().model
    esper.load_state_dict(loop.run(3).model, best.state_dict())
    assert same_state(loop.controller.result().model, best)


@pytest.mark.parametrize("new_optimizer", [torch.optim.SGD, partial(torch.optim.LBFGS, max_iter=1)])
def test_ones_own_optimizer_gets_the_seeds_only_once_they_are_handed_over(tmp_path, new_optimizer):
    recipe = write_recipe(tmp_path / "r.yaml", germinate("late"))
    loop = Loop(stack(), recipe, seed_optimizer=partial(torch.optim.SGD, lr=0)).run(4)
    weight = next(each for name, each in loop.model.named_parameters() if "esper" in name)
    before = weight.clone()

    def fine_tune():
        optimizer = new_optimizer(loop.model.train().parameters())
        for _ in range(2):
            optimizer.step(lambda: (loss := loop.loss()).backward() or loss.detach())

    fine_tune()
    assert torch.equal(weight, before)
    loop.controller.detach(keep_seeds=True)
    fine_tune()
    assert not torch.equal(weight, before)
    with pytest.raises(ConfigError, match="has been detached"):
        loop.controller.load_state_dict({})

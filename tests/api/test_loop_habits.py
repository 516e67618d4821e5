"""What training loops hold: accumulation, clipping, schedulers, averages and early stopping."""

import copy
from functools import partial
from weakref import WeakSet

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn, get_swa_multi_avg_fn
from torch.utils.checkpoint import checkpoint

import esper
from esper.kasmina.seeds.ownership import numbered_seeds
from esper.leyline.actions import BlendStyle
from esper.tolaria import following
from tests.api.own_loop import IMAGES, LABELS, Loop, stack, three_seeds
from tests.support import act, germinate, same_state, write_recipe

PLAIN_SGD = partial(torch.optim.SGD, lr=0.1)


@pytest.fixture
def one_seed(tmp_path):
    return write_recipe(tmp_path / "one.yaml", germinate("late"))


@pytest.fixture
def comings_and_goings(tmp_path):
    actions = [germinate("late", tempo=5), germinate("early", "attention"), *[act("WAIT")] * 2]
    regate = act("SET_ALPHA_TARGET", "early", style=BlendStyle.GATED_GATE, alpha_target=0.5)
    prune = act("PRUNE", "late", alpha_speed=0)
    return write_recipe(tmp_path / "many.yaml", *actions, prune, regate, germinate("mid"))


def seed_weights(model):
    weights = (each for _, seed in numbered_seeds(model) for each in seed.parameters())
    return nn.utils.parameters_to_vector(weights).detach()


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_accumulated_batches_train_the_seeds_as_one_batch_does(one_seed, scaled, fused):
    def trained(parts, scaler):
        torch.manual_seed(0)
        loop = Loop(stack(), one_seed, scaler=scaler, seed_optimizer=PLAIN_SGD)
        optimizer = torch.optim.SGD(loop.model.parameters(), 0.02, fused=fused)
        for _ in range(4):
            for _ in range(parts):
                loop.scaler.scale((loss := loop.loss()) / parts).backward()
                loop.controller.after_batch(loss)
            loop.scaler.step(optimizer)
            loop.scaler.update()
            optimizer.zero_grad()
            loop.validate()
        return nn.utils.parameters_to_vector(loop.model.parameters())

    accumulated = trained(2, torch.amp.GradScaler("cpu") if scaled else None)
    assert torch.allclose(accumulated, trained(1, None), atol=1e-6)


@pytest.mark.parametrize("order", [("seeds", "clip", "host"), ("clip", "seeds", "host")])
def test_clipping_reaches_the_seeds_on_either_side_of_after_batch(one_seed, order):
    loop = Loop(stack(), one_seed, seed_optimizer=PLAIN_SGD).run(4)
    loop.model[4].weight.data *= 30
    loop.order, before = order, seed_weights(loop.model)
    loop.batch()
    assert numbered_seeds(loop.model)[0][1].alpha > 0
    assert 0 < (seed_weights(loop.model) - before).norm() <= 0.1 * 0.5


@pytest.mark.parametrize("seeds_scale", [1, 1e4, torch.nan])
def test_an_unseen_seed_does_not_shorten_the_hosts_clipped_step(one_seed, seeds_scale):
    def trained(policy):
        torch.manual_seed(0)
        loop = Loop(stack(), policy)
        loop.model[4].weight.data *= 30
        for _, seed in numbered_seeds(loop.model):
            seed.body[-1].register_forward_hook(lambda _layer, _inputs, h: h * seeds_scale)
        loop.order = "clip", "seeds", "host"
        loop.batch()
        return nn.utils.parameters_to_vector(loop.optimizer.param_groups[0]["params"])

    torch.testing.assert_close(trained(one_seed), trained("never"), rtol=0, atol=1e-7)


def test_an_unseen_seed_steps_by_its_true_gradient(one_seed):
    loop = Loop(stack(), one_seed, seed_optimizer=PLAIN_SGD)
    loop.loss().backward()  # `zero_grad` must discard this one
    twin, before = copy.deepcopy(loop.model.train()), seed_weights(loop.model)
    twin.zero_grad()
    F.cross_entropy(twin(IMAGES), LABELS).backward()
    gradients = [each.grad for each in numbered_seeds(twin)[0][1].parameters()]
    loop.batch()
    expected = before - 0.1 * nn.utils.parameters_to_vector(gradients)
    assert not torch.equal(expected, before) and torch.allclose(seed_weights(loop.model), expected)


@pytest.mark.parametrize("skipper", ["the loop", "the scaler", "a fused optimizer"])
def test_a_batch_that_the_host_skips_leaves_the_seeds_as_they_were(one_seed, skipper):
    scaler = None if skipper == "the loop" else torch.amp.GradScaler("cpu")
    loop = Loop(stack(), one_seed, scaler=scaler)
    loop.optimizer = torch.optim.SGD(loop.model[0].parameters(), fused="fused" in skipper)
    before = seed_weights(loop.run(3).model)
    loop.scaler.scale(loss := loop.loss() * torch.nan).backward()
    loop.controller.after_batch(loss)
    if scaler:
        scaler.unscale_(loop.optimizer)
        nn.utils.clip_grad_norm_(loop.model.parameters(), 1.0)
        scaler.step(loop.optimizer)
        scaler.update()
    else:
        loop.optimizer.zero_grad()
    assert torch.equal(seed_weights(loop.model), before)
    assert all(each.grad is None for each in numbered_seeds(loop.model)[0][1].parameters())


def test_a_scaler_that_attach_was_not_given_is_found(one_seed):
    def trained(is_given):
        torch.manual_seed(0)
        scaler = torch.amp.GradScaler("cpu")
        loop = Loop(
            stack(), one_seed, scaler=scaler if is_given else None, seed_optimizer=PLAIN_SGD
        )
        loop.scaler, loop.order = scaler, ("unscale", "clip", "seeds", "host")
        return nn.utils.parameters_to_vector(loop.run(6).model.parameters())

    assert torch.allclose(trained(False), trained(True), atol=1e-6)


def test_the_last_detach_removes_the_hooks_from_every_optimizer(one_seed, monkeypatch):
    monkeypatch.setattr(following, "_FOLLOWERS", WeakSet())  # other tests leave theirs attached
    first, second = Loop(stack(), one_seed), Loop(stack(), one_seed)
    first.controller.detach()
    assert following._after_step in _global_optimizer_post_hooks.values()
    second.controller.detach()
    assert following._after_step not in _global_optimizer_post_hooks.values()


def test_the_seeds_slow_down_with_the_hosts_scheduler(one_seed):
    def second_move(gamma):
        torch.manual_seed(0)
        loop = Loop(stack(), one_seed, seed_optimizer=PLAIN_SGD)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(loop.optimizer, gamma)
        loop.batch()
        scheduler.step()
        before = seed_weights(loop.model)
        loop.batch()
        return (seed_weights(loop.model) - before).norm().item()

    assert second_move(0.25) == pytest.approx(second_move(1.0) / 4, rel=1e-3)
    assert second_move(4.0) == second_move(1.0) > 0


@pytest.mark.parametrize("frozen", [False, True])
def test_seeds_learn_in_a_loop_that_has_no_optimizer(one_seed, frozen):
    loop = Loop(stack().requires_grad_(not frozen), one_seed)
    loop.order, before = ["seeds"], seed_weights(loop.model)
    assert not torch.equal(seed_weights(loop.run(2).model), before)


def test_weights_that_are_saved_after_a_validation_load_with_its_score(comings_and_goings):
    loop, saved = Loop(stack(), comings_and_goings), []
    for _ in range(8):
        loop.batch()
        saved.append((loop.validate().val_loss, copy.deepcopy(loop.model.state_dict())))
    assert len({len(state) for _, state in saved}) >= 3
    for loss, state in saved:
        loop.model.load_state_dict(state)
        assert F.cross_entropy(loop.model.eval()(IMAGES), LABELS).item() == loss
    loop.model.load_state_dict(saved[2][1])
    loop.controller.detach(keep_seeds=True)
    assert torch.equal(loop.controller.result().model(IMAGES), loop.model(IMAGES))


@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_averaged_model_from_before_the_growth_averages_the_seeds(
    comings_and_goings, use_buffers
):
    model, expected = stack(), {}
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=use_buffers)
    loop = Loop(model, comings_and_goings)
    for _ in range(8):
        loop.batch()
        average.update_parameters(model)
        now = {name: each.detach().clone() for name, each in model.named_parameters()}
        expected = {name: (expected.get(name, each) + each) / 2 for name, each in now.items()}
        torch.testing.assert_close(dict(average.module.named_parameters()), expected)
        assert repr(average.module) == repr(model)
        loop.validate()


@pytest.mark.parametrize("options", [{}, {"multi_avg_fn": get_swa_multi_avg_fn()}])
def test_an_equal_weight_average_counts_a_seed_from_when_it_grew(tmp_path, options):
    recipe = write_recipe(tmp_path / "r.yaml", act("WAIT"), act("WAIT"), germinate("late"))
    average, seen = AveragedModel(model := stack(), **options), {}
    loop = Loop(model, recipe)
    for _ in range(6):
        loop.batch()
        average.update_parameters(model)
        for name, each in model.named_parameters():
            seen.setdefault(name, []).append(each.detach().clone())
        loop.validate()
    assert {len(each) for each in seen.values()} == {4, 6}
    expected = {name: torch.stack(each).mean(0) for name, each in seen.items()}
    torch.testing.assert_close(dict(average.module.named_parameters()), expected)


def test_an_average_of_ones_own_gets_the_seeds_from_match_seeds(comings_and_goings):
    average = copy.deepcopy(model := stack())
    loop = Loop(model, comings_and_goings)
    for _ in range(8):
        loop.batch()
        esper.match_seeds(average, model)
        for kept, new in zip(*(m.state_dict().values() for m in (average, model)), strict=True):
            kept.copy_(new)
        assert same_state(average, model)
        loop.validate()
    with pytest.raises(esper.ConfigError, match="no copy of the model"):
        esper.match_seeds(nn.Linear(2, 2), model)


class FrozenBody(nn.Module):
    def __init__(self, run):
        super().__init__()
        layers, self.run = stack(), run
        self.body, self.head = layers[:3].requires_grad_(False), layers[3:]

    def forward(self, x):
        return self.head(self.run(self.body, x))


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    "run",
    [
        partial(checkpoint, use_reentrant=True),
        lambda body, x: body(x).detach(),
        lambda body, x: torch.no_grad()(body)(x),
    ],
)
def test_a_seed_that_no_gradient_reaches_is_pointed_out(one_seed, run):
    with pytest.warns(UserWarning, match="No gradient reaches the seed on body"):
        Loop(FrozenBody(run), one_seed).run(1)


@pytest.mark.filterwarnings("error")
def test_a_seed_learns_inside_a_checkpoint_that_is_not_reentrant(one_seed):
    loop = Loop(FrozenBody(partial(checkpoint, use_reentrant=False)), one_seed)
    before = seed_weights(loop.model)
    assert not torch.equal(seed_weights(loop.run(3).model), before)


def test_a_graph_that_was_compiled_without_seeds_is_not_used_for_a_model_with_them(tmp_path):
    torch._dynamo.config.skip_nnmodule_hook_guards = True  # as in a new process
    compiled = torch.compile(stack().eval(), backend="eager")
    compiled(IMAGES)
    grown = Loop(stack(), three_seeds(tmp_path)).run(4).model.eval()
    esper.load_state_dict(compiled, grown.state_dict())
    assert torch.equal(compiled(IMAGES), grown(IMAGES))
    esper.load_state_dict(blank := stack().eval(), compiled.state_dict())
    assert same_state(blank, grown)


@pytest.mark.slow
@pytest.mark.parametrize("stack_of", ["grow", "attach"])
def test_a_compiled_model_trains_and_validates_with_its_seeds(one_seed, stack_of):
    torch.compiler.reset()
    compiled = torch.compile(stack(), backend="eager", fullgraph=stack_of == "attach")
    compiled(IMAGES)
    if stack_of == "grow":
        batches, options = [(IMAGES, LABELS)], {"episode_length": 2, "batches_per_step": 2}
        result = esper.grow(compiled, batches, batches, policy=one_seed, quiet=True, **options)
    else:
        result = Loop(compiled, one_seed, episode_length=2).run(2).controller.result()
    loss = F.cross_entropy(result.model(IMAGES), LABELS).item()
    assert result.model.grafts[0].body[1].num_batches_tracked >= 3
    assert result.slots["late"] == "2" and loss == pytest.approx(result.history[-1].val_loss)

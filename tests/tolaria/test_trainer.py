import pytest
import torch

from esper.kasmina.seeds.cnn_blueprints import CNN_BLUEPRINTS
from esper.leyline.actions import BlendStyle
from esper.leyline.stages import SeedStage
from esper.tolaria.controller import lr_factor
from tests.support import (
    act,
    germinate,
    new_episode,
    pass_steps,
    play,
    seed_parameters,
    some_digits,
    tiny_model,
    tiny_scenario,
)


def episode_with(*actions, amp_dtype=None):
    hardware = {"amp": True, "amp_dtype": amp_dtype} if amp_dtype else {}
    scenario = tiny_scenario(gradient_telemetry_stride=1, hardware=hardware)
    episode = new_episode(scenario)
    for action in actions:
        episode.model.act(action)
    return episode


def train_on(episode, batches, host_factor=1.0, seed_factor=1.0):
    """The mean loss, and the seeds' gradients."""
    episode.trainer.begin_step(host_factor)
    episode.controller.seed_trainer.begin_step(seed_factor)
    for batch in batches:
        episode.trainer.train_batch(batch)
    return episode.controller.seed_trainer.end_step()


def train_steps(episode, steps=1, lr_factor=1.0):
    return [train_on(episode, next(episode.batches), lr_factor, lr_factor) for _ in range(steps)][
        -1
    ]


def same_host(seeded, plain):
    own = seeded.model.host.state_dict()
    return all(torch.equal(own[key], value) for key, value in plain.model.host.state_dict().items())


@pytest.mark.parametrize("style", BlendStyle)
@pytest.mark.parametrize("blueprint", CNN_BLUEPRINTS)
def test_a_seed_in_training_learns_and_leaves_the_host_bit_identical(blueprint, style):
    plain = episode_with()
    seeded = episode_with(*(germinate(slot, blueprint, style=style) for slot in ("early", "late")))
    before = [parameter.clone() for parameter in seed_parameters(seeded.model)]
    assert train_steps(seeded, 2)[0] == train_steps(plain, 2)[0]
    assert same_host(seeded, plain)
    assert not any(map(torch.equal, before, seed_parameters(seeded.model)))


def test_even_a_seed_full_of_nan_cannot_touch_the_host_while_in_training():
    plain, seeded = episode_with(), episode_with(germinate())
    for parameter in seed_parameters(seeded.model):
        parameter.data.fill_(torch.nan)
    assert train_steps(seeded)[0] == train_steps(plain)[0]
    assert same_host(seeded, plain)


@pytest.mark.parametrize("blueprint", CNN_BLUEPRINTS)
def test_every_blueprint_lowers_the_loss_of_a_frozen_host(blueprint):
    episode, batch = episode_with(germinate("late", blueprint)), some_digits(64)
    pass_steps(episode.model, 4)
    losses = [train_on(episode, [batch] * 25, 0.0, 2.0)[0] for _ in range(2)]
    assert losses[1] < losses[0] - 0.005


def test_from_blending_on_gradients_flow_through_the_seed_into_the_host():
    model, (images, _) = tiny_model(), some_digits()
    model.act(germinate("late", "norm"))  # at alpha 1 this seed is the only way through
    pass_steps(model, 4)
    model.host(images).square().sum().backward()
    assert model.host.blocks[0].conv.weight.grad.abs().sum() > 0


def test_a_prune_frees_the_seeds_optimizer_and_leaves_the_hosts_alone():
    episode = episode_with(germinate(style=BlendStyle.GATED_GATE))
    train_steps(episode)
    hosts, seeds = (
        dict(episode.trainer.optimizers.by_part),
        episode.controller.seed_trainer.optimizers,
    )
    assert len(seeds.by_part) == 2
    pass_steps(episode.model, 1)
    episode.model.act(act("PRUNE"))
    train_steps(episode)
    assert not seeds.by_part and episode.trainer.optimizers.by_part == hosts


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_gradient_telemetry_is_unscaled_under_mixed_precision(dtype):
    exact, mixed = episode_with(germinate()), episode_with(germinate(), amp_dtype=dtype)
    (exact_loss, expected), (loss, found) = (train_steps(each, 3, 2e-5) for each in (exact, mixed))
    assert loss != exact_loss
    assert found["mid"].norm == pytest.approx(expected["mid"].norm, rel=0.2)
    assert found["mid"].over_hosts == pytest.approx(expected["mid"].over_hosts, rel=0.2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_strict_gates_open_at_the_same_steps_under_mixed_precision(dtype):
    def stages(**hardware):
        scenario = tiny_scenario(gates="strict", max_epochs=8, hardware=hardware)
        (episode,) = play(scenario, {0: germinate()})
        return [state.reports["mid"].stage for state in episode.trace.states]

    assert stages(amp=True, amp_dtype=dtype) == stages()
    assert stages()[-1] is SeedStage.HOLDING


def test_the_rate_is_flat_and_then_falls():
    assert [lr_factor(step, 4) for step in range(4)] == [1, 1, 0.75, 0.25]
    assert lr_factor(0, 1) == 1


@pytest.mark.slow
def test_a_seed_that_germinates_after_compilation_takes_effect():
    recipe = {2: germinate(blueprint="conv_heavy")}
    torch._dynamo.utils.counters.clear()
    shape = {"max_epochs": 8, "budget": "batches"}  # so that an unseen seed costs no batches
    (compiled,) = play(tiny_scenario(**shape, hardware={"compile": True}), recipe)
    (eager,) = play(tiny_scenario(**shape), recipe)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
    assert compiled.trace.validation.loss == pytest.approx(eager.trace.validation.loss, abs=2e-3)
    own, twin = (
        [state.signals.metrics.val_loss for state in trace.states]
        for trace in (compiled.trace, compiled.twin)
    )
    assert own[:4] == pytest.approx(twin[:4], abs=1e-6)  # until its first blend
    assert abs(compiled.trace.validation.loss - compiled.twin.validation.loss) > 1e-3


@pytest.mark.parametrize(("budget", "share"), [("compute", 0.02), ("batches", 1)])
def test_an_unseen_seed_learns_slowly_under_a_compute_budget(budget, share):
    episode, rates = new_episode(tiny_scenario(budget=budget, max_epochs=8), {0: germinate()}), []
    for _ in range(2):  # unseen, and then blending
        episode.step()
        (group,) = episode.controller.seed_trainer.optimizers.by_part["mid.body"].param_groups
        rates.append(group["lr"])
    assert rates == pytest.approx([0.05 * share, 0.05])

import pytest
import torch

from esper.kasmina.cnn_blueprints import CNN_BLUEPRINTS
from esper.leyline.actions import BlendStyle
from esper.leyline.stages import SeedStage
from esper.simic.environment import Environment
from esper.simic.world import EpisodeSpec
from esper.tamiyo.policy import NeverTamiyo
from esper.tolaria.trainer import lr_factor
from tests.support import (
    act,
    germinate,
    pass_steps,
    play,
    same_state,
    some_digits,
    tiny_model,
    tiny_world,
)


def trainer_with(*actions, amp_dtype=None):
    hardware = {"amp": True, "amp_dtype": amp_dtype} if amp_dtype else {}
    world = tiny_world(gradient_telemetry_stride=1, hardware=hardware)
    trainer = Environment(world, EpisodeSpec(0, 0, NeverTamiyo)).trainer
    for action in actions:
        trainer.model.act(action)
    return trainer


def train_steps(trainer, steps=1, lr_factor=1.0):
    batches = trainer.task.steps(0)
    for _ in range(steps):
        trainer.begin_step(lr_factor)
        trainer.seeds.begin_step(lr_factor)
        for batch in next(batches):
            trainer.train_batch(batch)
        loss = trainer.seeds.end_step()
    return loss


@pytest.mark.parametrize("style", BlendStyle)
@pytest.mark.parametrize("blueprint", CNN_BLUEPRINTS)
def test_a_seed_in_training_learns_and_leaves_the_host_bit_identical(blueprint, style):
    plain = trainer_with()
    seeded = trainer_with(*(germinate(slot, blueprint, style=style) for slot in ("early", "late")))
    before = [parameter.clone() for parameter in seeded.model.slot_modules.parameters()]
    assert train_steps(seeded, 2) == train_steps(plain, 2)
    assert same_state(seeded.model.host, plain.model.host)
    assert not any(map(torch.equal, before, seeded.model.slot_modules.parameters()))


def test_even_a_seed_full_of_nan_cannot_touch_the_host_while_in_training():
    plain, seeded = trainer_with(), trainer_with(germinate())
    for parameter in seeded.model.slots["mid"].parameters():
        parameter.data.fill_(torch.nan)
    assert train_steps(seeded) == train_steps(plain)
    assert same_state(seeded.model.host, plain.model.host)


@pytest.mark.parametrize("blueprint", CNN_BLUEPRINTS)
def test_every_blueprint_lowers_the_loss_of_a_frozen_host(blueprint):
    trainer, batch = trainer_with(germinate("late", blueprint)), some_digits(64)
    pass_steps(trainer.model, 4)
    losses = []
    for _ in range(2):
        trainer.begin_step(0.0)
        trainer.seeds.begin_step(2.0)
        for _ in range(25):
            trainer.train_batch(batch)
        losses.append(trainer.seeds.end_step())
    assert losses[1] < losses[0] - 0.005


def test_from_blending_on_gradients_flow_through_the_seed_into_the_host():
    model, (images, _) = tiny_model(), some_digits()
    model.act(germinate("late", "norm"))  # at alpha 1 this seed is the only way through
    pass_steps(model, 4)
    model(images).square().sum().backward()
    assert model.host.blocks[0].conv.weight.grad.abs().sum() > 0


def test_a_prune_frees_the_seeds_optimizer_and_leaves_the_hosts_alone():
    trainer = trainer_with(germinate(style=BlendStyle.GATED_GATE))
    train_steps(trainer)
    host_optimizer = trainer.optimizers[trainer.model.host]
    assert len(trainer.seeds.optimizers) == 2
    pass_steps(trainer.model, 1)
    trainer.model.act(act("PRUNE"))
    train_steps(trainer)
    assert not trainer.seeds.optimizers and list(trainer.optimizers.values()) == [host_optimizer]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_gradient_telemetry_is_unscaled_under_mixed_precision(dtype):
    exact, mixed = trainer_with(germinate()), trainer_with(germinate(), amp_dtype=dtype)
    assert train_steps(mixed, 3, lr_factor=2e-5) != train_steps(exact, 3, lr_factor=2e-5)
    expected, found = (each.model.slots["mid"].metrics for each in (exact, mixed))
    assert found.seed_gradient_norm == pytest.approx(expected.seed_gradient_norm, rel=0.2)
    assert found.seed_gradient_norm_ratio == pytest.approx(
        expected.seed_gradient_norm_ratio, rel=0.2
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_strict_gates_open_at_the_same_steps_under_mixed_precision(dtype):
    def stages(**hardware):
        world = tiny_world(gates="strict", max_epochs=8, hardware=hardware)
        (episode,) = play(world, {0: germinate()})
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
    (compiled,) = play(tiny_world(max_epochs=8, hardware={"compile": True}), recipe)
    (eager,) = play(tiny_world(max_epochs=8), recipe)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
    assert compiled.trace.validation.loss == pytest.approx(eager.trace.validation.loss, abs=2e-3)
    own, twin = (
        [state.signals.metrics.val_loss for state in trace.states]
        for trace in (compiled.trace, compiled.twin)
    )
    assert own[:4] == pytest.approx(twin[:4], abs=1e-6)  # until its first blend
    assert abs(compiled.trace.validation.loss - compiled.twin.validation.loss) > 1e-3

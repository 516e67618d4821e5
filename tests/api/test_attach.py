import copy
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import esper
from esper import ConfigError
from esper.tasks.loaders import adamw
from esper.tolaria.controller import lr_factor
from tests.support import UsersNet, digit_loaders, germinate, same_state, write_recipe

IMAGES, LABELS = digit_loaders()[1].dataset.tensors
Pair = namedtuple("Pair", "features extra")


def attach(model, example=IMAGES[:1], **options):
    return esper.attach(model, example, **{"policy": "never", "quiet": True} | options)


def own_loop(model, controller, steps, scaler=None):
    def validate():
        outputs = model(IMAGES)
        return F.cross_entropy(outputs, LABELS), 100 * (outputs.argmax(1) == LABELS).float().mean()

    optimizer = adamw(3e-3)(list(model.parameters()))
    scaler, records = scaler or torch.amp.GradScaler("cpu", enabled=False), []
    for step in range(steps + 1):
        with torch.inference_mode():
            records.append(controller.after_validation(validate))
        if step < steps:
            optimizer.param_groups[0]["lr"] = 3e-3 * lr_factor(step, steps)
            optimizer.zero_grad()
            scaler.scale(loss := F.cross_entropy(model(IMAGES), LABELS)).backward()
            scaler.unscale_(optimizer)
            controller.after_batch(loss)
            scaler.step(optimizer)
            scaler.update()
    return records


def test_attaching_changes_no_output_key_statistic_or_mode():
    model = UsersNet()
    model.stem.eval()
    original = copy.deepcopy(model)
    attach(model)
    assert same_state(model, original) and model.body.training and not model.stem.training
    assert torch.equal(model(IMAGES), original(IMAGES))


@pytest.mark.parametrize("scaled", [False, True])
def test_a_loop_of_ones_own_grows_what_grow_does(tmp_path, scaled):
    recipe = write_recipe(tmp_path / "recipe.yaml", germinate("early"), germinate("late", "norm"))
    model, batches, options = (
        UsersNet(),
        [(IMAGES, LABELS)],
        {"policy": recipe, "episode_length": 6},
    )
    alike = {"budget": "batches", "restore_best": False, "optimizer": adamw(3e-3), "quiet": True}
    alike |= {"schedule": lambda share: lr_factor(int(6 * share), 6), "kernels": "torch"}
    grown = esper.grow(model, batches, batches, batches_per_step=1, **alike, **options)
    keys, scaler = list(model.state_dict()), torch.amp.GradScaler("cpu") if scaled else None
    controller = attach(model, scaler=scaler, **options)
    first, *records = own_loop(model, controller, 6, scaler)
    result = controller.result()
    assert first is None and records == result.history
    assert [r.val_loss for r in records] == pytest.approx([r.val_loss for r in grown.history], 1e-4)
    assert torch.allclose(result.model(IMAGES), grown.model(IMAGES), atol=1e-3)
    assert torch.equal(model.eval()(IMAGES), result.model(IMAGES))
    assert controller.after_validation(lambda: 1.0) is None

    with pytest.raises(ConfigError, match="already attached"):
        attach(model)
    controller.detach()
    assert not torch.equal(model(IMAGES), result.model(IMAGES))
    assert list(model.state_dict()) == keys and not model.body._forward_hooks
    assert torch.equal(controller.result().model(IMAGES), result.model(IMAGES))
    attach(model)


def test_a_submodule_that_returns_a_tuple_keeps_its_other_parts(tmp_path):
    class Twofold(nn.Conv2d):
        def forward(self, x):
            return Pair(super().forward(x), x.mean((1, 2, 3))[:, None])

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = Twofold(1, 10, 3)

        def forward(self, x):
            pair = self.block(x)
            return pair.features.relu_().mean((2, 3)) + pair.extra

    model = Net()
    recipe = write_recipe(tmp_path / "recipe.yaml", germinate("block"))
    controller = attach(model, slots=["block"], policy=recipe, episode_length=5)
    own_loop(model, controller, 5)
    plain, grown = model.block.forward(IMAGES), controller.result().model.host.block(IMAGES)
    assert torch.equal(plain.extra, grown.extra) and not torch.equal(plain.features, grown.features)


@pytest.mark.parametrize(
    ("slots", "reason"),
    [
        (["act"], "'act' is called more than once"),
        (["bdy"], "no submodule 'bdy'"),
        (["head.*"], r"no submodule 'head\.\*'"),
        (["spare"], "'spare' is never called"),
        (["stem", "stem"], "each once"),
    ],
)
def test_an_unusable_slot_is_refused_with_the_usable_names(slots, reason):
    model, usable = UsersNet(), "stem, body.0, body.1, body.2, body.3, body, head."
    with pytest.raises(ConfigError, match=f"{reason}.*The usable names are: {usable}"):
        attach(model, slots=slots)
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_that_drops_its_padding_still_runs_its_seeds(tmp_path):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True), 3)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    inputs = {"src": torch.randn(2, 5, 8), "src_key_padding_mask": padding}
    batches, options = [(inputs, inputs["src"])], {"batches_per_step": 2, "episode_length": 4}
    recipe = write_recipe(tmp_path / "recipe.yaml", germinate("mid", "attention"))
    options |= {"policy": recipe, "loss": F.mse_loss, "slots": "layers.*"}
    grown = esper.grow(encoder, batches, batches, **options).model
    padded = grown(**inputs)
    with torch.no_grad():
        ragged = grown(**inputs)
    assert len(grown.grafts) == 1 and not ragged[padding].any()
    assert torch.allclose(padded[~padding], ragged[~padding], atol=1e-5)


def test_a_result_in_mid_episode_is_the_model_that_was_validated(tmp_path):
    model = UsersNet()
    recipe = write_recipe(tmp_path / "recipe.yaml", germinate("late", tempo=8))
    controller = attach(model, policy=recipe, episode_length=9)
    last = own_loop(model, controller, 3)[-1]
    model.kept = {"activation": model.eval()(IMAGES)}
    loss = F.cross_entropy(controller.result().model(IMAGES), LABELS)
    assert loss.item() == pytest.approx(last.val_loss, abs=1e-6)


def test_mistakes_in_ones_own_loop_are_pointed_out():
    with pytest.raises(ConfigError, match="Give its inputs alone"):
        attach(UsersNet(), (IMAGES, LABELS))
    controller = attach(UsersNet().eval())
    with pytest.warns(UserWarning, match="from 0 to 100"):
        controller.after_validation(lambda: (0.3, 0.93))
    with pytest.raises(ConfigError, match="Call after_batch"):
        controller.after_validation(lambda: 1.0)
    with pytest.warns(UserWarning, match=r"model\.train\(\)"):
        controller.after_batch(1.0)


def test_named_slots_go_in_the_order_of_the_forward_pass():
    def slots(*names):
        return attach(UsersNet(), slots=names).result().slots

    assert slots("body", "stem") == {"mid": "stem", "late": "body"}
    assert list(slots("body", "stem", "body.0", "body.1")) == ["stem", "body.0", "body.1", "body"]


@pytest.mark.parametrize(("validate", "message"), [(0.5, "the function"), (dict, "must return")])
def test_a_wrong_validation_is_explained(validate, message):
    with pytest.raises(ConfigError, match=message):
        attach(UsersNet()).after_validation(validate)

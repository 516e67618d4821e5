"""Models that were written with no thought of Esper."""

import pytest
import torch
from torchvision import models

import esper
from esper.kasmina.calls import call, prediction_of
from esper.leyline.actions import BlendStyle
from tests.support import germinate, run_python, stories, write_recipe

pytestmark = pytest.mark.slow


def small_vit():
    model = models.VisionTransformer(32, 8, 4, 2, 16, 32, num_classes=4)
    model.heads.head.reset_parameters()  # torchvision's zeros would hide any change
    return model


VISION = {
    "resnet18": (
        lambda: models.resnet18(num_classes=4),
        ["maxpool", "layer2", "layer3"],
    ),
    "mobilenet_v3_small": (
        lambda: models.mobilenet_v3_small(num_classes=4),
        ["features.0", "features.4", "features.8"],
    ),
    "vit": (
        small_vit,
        ["encoder.dropout", *(f"encoder.layers.encoder_layer_{n}" for n in (1, 3))],
    ),
}


def check_growth(model, batches, example, slots, tmp_path):
    """Attach, grow three seeds, save and export. Returns the result."""
    before, keys = prediction_of(call(model.eval(), example)), list(model.state_dict())
    assert before.std() > 0
    recipe = write_recipe(
        tmp_path / "recipe.yaml",
        germinate("late", "attention", style=BlendStyle.GATED_GATE),
        germinate("mid", "attention"),
        germinate("early", "norm", tempo=8),
    )
    controller = esper.attach(model, example, policy=recipe, quiet=True)
    controller.after_validation(lambda: 1.0)  # germinates a seed, which is still unseen
    assert torch.equal(prediction_of(call(model, example)), before)
    assert list(controller.result().slots.values()) == slots
    assert set(keys) < set(model.state_dict())
    controller.detach()
    assert list(model.state_dict()) == keys

    options = {"episode_length": 4, "batches_per_step": 1, "quiet": True}
    result = esper.grow(model, batches, batches, policy=recipe, **options)
    assert len(result.model.grafts) == 3 and not any(step.rolled_back for step in result.history)
    assert result.history[-1].train_loss < result.history[0].train_loss
    assert torch.equal(prediction_of(call(model, example)), before)

    expected = prediction_of(call(result.model, example)).detach()
    restored = esper.restore(result.save(tmp_path / "grown.pt"), model)
    assert torch.equal(prediction_of(call(restored, example)), expected)
    result.export(tmp_path / "grown.pt2")
    torch.save((example, expected), tmp_path / "expected.pt")
    script = """
import sys, torch
sys.modules["esper"] = sys.modules["torchvision"] = sys.modules["transformers"] = None
torch.set_num_threads(1)  # as here, since threads change the order of a sum
model, (example, expected) = torch.export.load("grown.pt2").module(), torch.load("expected.pt")
found = model(**example) if isinstance(example, dict) else model(example)
print((found - expected).abs().max().item())
"""
    finished = run_python("-c", script, cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert float(finished.stdout) < 1e-5
    assert len(esper.grow(model, batches, batches, **options | {"episode_length": 2}).history) == 2
    return result


@pytest.mark.parametrize("name", VISION)
def test_torchvision(name, tmp_path):
    build, slots = VISION[name]
    batches = [(torch.randn(8, 3, 32, 32), torch.arange(8) % 4)]
    check_growth(build(), batches, torch.randn(3, 3, 32, 32), slots, tmp_path)


def test_distilgpt2(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    model, tokenizer = (k.from_pretrained(name) for k in (AutoModelForCausalLM, AutoTokenizer))
    tokens = tokenizer(stories(5), max_length=12, truncation=True, return_tensors="pt")
    batch = {key: value[:2] for key, value in tokens.items()}
    example = {key: value[2:, :9] for key, value in tokens.items()}
    slots = [f"transformer.h.{n}" for n in (0, 3, 5)]
    result = check_growth(model, [batch | {"labels": batch["input_ids"]}], example, slots, tmp_path)
    assert result.history[-1].val_loss < result.history[0].val_loss

"""This module lists the standard models on which starting small is judged, with their budgets.

`STANDARD` and `CONVERGING` were fixed before any tuning. Every choice is made on `CHOOSING`.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import timm
import torchvision
import transformers
from torch import nn
from torchvision.models import vgg
from torchvision.models.resnet import BasicBlock
from torchvision.ops import Conv2dNormActivation

from experiments.zoo.data import CONTEXT, VOCABULARY


class Entry(NamedTuple):
    data: str
    build: Callable[[], nn.Module]
    batches: int  # the budget, in batches of the whole model
    batch_size: int = 64


def resnet18() -> nn.Module:
    return torchvision.models.resnet18(num_classes=10)


def grey_resnet18() -> nn.Module:
    return timm.create_model("resnet18", in_chans=1, num_classes=10)


def vgg11() -> nn.Module:
    """Return VGG-11's convolutions under one linear layer, its usual form for 32×32 images."""
    features = vgg.make_layers(vgg.cfgs["A"], batch_norm=True)
    return nn.Sequential(features, nn.Flatten(), nn.Linear(512, 10))


def language_model(family: str, width: int, layers: int, **settings: int) -> nn.Module:
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=VOCABULARY,
        max_position_embeddings=CONTEXT,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
        **settings,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def mlp(inputs: int, *widths: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), torchvision.ops.MLP(inputs, list(widths)))


from_timm = partial(partial, timm.create_model, num_classes=10)

STANDARD = {
    "resnet18/cifar10": Entry("cifar10", resnet18, 150),
    "vgg11/cifar10": Entry("cifar10", vgg11, 130, 32),
    "mobilenet_v2/cifar10": Entry(
        "cifar10", partial(torchvision.models.mobilenet_v2, num_classes=10), 250
    ),
    "convnext_atto/cifar10": Entry("cifar10", from_timm("convnext_atto"), 250),
    "vit_tiny/cifar10": Entry(
        "cifar10", from_timm("vit_tiny_patch16_224", img_size=32, patch_size=8), 240, 32
    ),
    "gpt2/tinystories": Entry("tinystories", partial(language_model, "gpt2", 128, 6), 700, 16),
    "llama/tinystories": Entry(
        "tinystories", partial(language_model, "llama", 128, 6, intermediate_size=352), 850, 16
    ),
    "mlp/cifar10": Entry("cifar10", partial(mlp, 3072, 1024, 1024, 10), 3000),
}
CONVERGING = {
    "mlp/letter": Entry("letter", partial(mlp, 16, 1024, 1024, 26), 9000),
    "resnet18/digits": Entry("digits", grey_resnet18, 400, 32),
}


def resnet20(stem_stride: int = 2) -> nn.Module:
    """Return a ResNet-20, whose stem by default halves the images."""

    def stage(inputs: int, width: int, stride: int) -> nn.Module:
        skip = Conv2dNormActivation(inputs, width, 1, stride, activation_layer=None)
        first = BasicBlock(inputs, width, stride, skip if stride > 1 else None)
        return nn.Sequential(first, BasicBlock(width, width), BasicBlock(width, width))

    body = (
        Conv2dNormActivation(3, 16, stride=stem_stride),
        stage(16, 16, 1),
        stage(16, 32, 2),
        stage(32, 64, 2),
    )
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def plain_cnn(*widths: int) -> nn.Module:
    pairs = pairwise([3, *widths])
    layers = (nn.Sequential(Conv2dNormActivation(*each), nn.MaxPool2d(2)) for each in pairs)
    cells = (32 >> len(widths)) ** 2
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(cells * widths[-1], 10))


def sound_cnn(*widths: int) -> nn.Module:
    layers = (
        nn.Sequential(nn.Conv1d(a, b, 3, padding=1), nn.BatchNorm1d(b), nn.ReLU(), nn.MaxPool1d(2))
        for a, b in pairwise([32, *widths])
    )
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(widths[-1], 10))


def encoder() -> nn.Module:
    return torchvision.models.VisionTransformer(32, 8, 8, 4, 64, 256, num_classes=10)


CHOOSING = {
    "resnet20/cifar10": Entry("cifar10", resnet20, 200),
    "plain_cnn/cifar10": Entry("cifar10", partial(plain_cnn, 32, 64, 128, 256), 100),
    "regnet/cifar10": Entry("cifar10", from_timm("regnetx_002"), 80),
    "encoder/cifar10": Entry("cifar10", encoder, 150),
    "opt/tinystories": Entry(
        "tinystories", partial(language_model, "opt", 96, 4, ffn_dim=384), 250, 16
    ),
    "mlp/satellite": Entry("satellite", partial(mlp, 36, 768, 768, 768, 6), 400),
    "deep_mlp/cifar10": Entry("cifar10", partial(mlp, 3072, 256, 256, 256, 10), 1000),
    "mlp/spoken_digits": Entry("spoken_digits", partial(mlp, 32 * 63, 768, 768, 10), 80, 32),
    "deep_mlp/letter": Entry("letter", partial(mlp, 16, 512, 512, 512, 26), 300),
    "sound_cnn/spoken_digits": Entry("spoken_digits", partial(sound_cnn, 256, 256, 512), 100, 32),
}

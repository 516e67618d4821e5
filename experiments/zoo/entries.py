"""The pairs of model and data that judge a policy.

`CHOOSING` is for every choice. `ZOO` is scored once for each policy that ships. Its scores have
shaped its hosts and features, and those of `FRESH` have shaped nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import nn

from experiments.zoo import models as m


class Entry(NamedTuple):
    data: str
    build: Callable[[m.Size], nn.Module]
    batches_per_step: int


ZOO = {
    "resnet/cifar10": Entry("cifar10", partial(m.resnet, widths=[16, 32]), 60),
    "lenet/cifar10": Entry("cifar10", m.lenet, 80),
    "densenet/cifar10": Entry("cifar10", partial(m.densenet, growth=8, blocks=(2, 2)), 50),
    "efficientnet/cifar10": Entry("cifar10", partial(m.efficientnet, width=8), 50),
    "convnext/cifar10": Entry("cifar10", partial(m.convnext, width=12), 60),
    "vit/cifar10": Entry("cifar10", partial(m.vit, width=32, layers=2, patch=8), 60),
    "vgg/digits": Entry("digits", partial(m.vgg, widths=[20, 40]), 30),
    "vit/digits": Entry("digits", partial(m.vit, width=16, layers=1, patch=2), 60),
    "mlp/digits": Entry("digits", partial(m.mlp, width=80, layers=2), 40),
    "mlp/letter": Entry("letter", partial(m.mlp, width=32, layers=2), 250),
    "wide_mlp/letter": Entry("letter", partial(m.mlp, width=256, layers=3, norm=True), 60),
    "mlp/satellite": Entry("satellite", partial(m.mlp, width=24, layers=2), 150),
    "m5/spoken_digits": Entry("spoken_digits", partial(m.m5, widths=[8, 8, 16]), 70),
    "gru/spoken_digits": Entry("spoken_digits", partial(m.Recurrent, width=24, cell=nn.GRU), 25),
    "gpt2/tinystories": Entry(
        "tinystories", partial(m.language_model, family="gpt2", width=32, layers=2), 50
    ),
    "llama/tinystories": Entry(
        "tinystories", partial(m.language_model, family="llama", width=24, layers=1), 80
    ),
}
_POOLFORMER = {"patch_sizes": [7, 3], "strides": [4, 2], "padding": [2, 1], "num_encoder_blocks": 2}
FRESH = {
    "mobilenet_v3/cifar10": Entry("cifar10", partial(m.mobilenet_v3, width=8), 50),
    "poolformer/cifar10": Entry(
        "cifar10", partial(m.classifier, family="poolformer", widths=[16, 32], **_POOLFORMER), 50
    ),
    "bit/cifar10": Entry(
        "cifar10",
        partial(m.classifier, family="bit", widths=[32, 64], embedding_size=16, num_groups=4),
        50,
    ),
    "convnext_v2/cifar10": Entry(
        "cifar10", partial(m.classifier, family="convnextv2", widths=[16, 32], num_stages=2), 50
    ),
    "phi/tinystories": Entry(
        "tinystories", partial(m.language_model, family="phi", width=24, layers=1), 60
    ),
    "qwen2/tinystories": Entry(
        "tinystories",
        partial(m.language_model, family="qwen2", width=16, layers=2, num_key_value_heads=1),
        60,
    ),
}
CHOOSING = {
    "vgg/cifar10": Entry("cifar10", partial(m.vgg, widths=[8, 16, 32]), 50),
    "regnet/cifar10": Entry("cifar10", partial(m.regnet, widths=[16, 32]), 50),
    "shufflenet/cifar10": Entry("cifar10", partial(m.shufflenet, widths=[16, 32, 48, 64, 96]), 50),
    "mobilenet/cifar10": Entry("cifar10", partial(m.mobilenet, width=8), 20),
    "bare_vgg/digits": Entry("digits", partial(m.vgg, widths=[4, 4], norm=False), 60),
    "deep_mlp/letter": Entry("letter", partial(m.mlp, width=48, layers=3, norm=True), 120),
    "shallow_mlp/letter": Entry("letter", partial(m.mlp, width=64, layers=1), 250),
    "wide_mlp/satellite": Entry("satellite", partial(m.mlp, width=128, layers=3), 80),
    "wide_m5/spoken_digits": Entry("spoken_digits", partial(m.m5, widths=[32, 32, 64, 64]), 30),
    "lstm/spoken_digits": Entry("spoken_digits", partial(m.Recurrent, width=16, cell=nn.LSTM), 50),
    "lstm/tinystories": Entry("tinystories", partial(m.Recurrent, width=32, cell=nn.LSTM), 100),
    "neox/tinystories": Entry(
        "tinystories", partial(m.language_model, family="gpt_neox", width=16, layers=2), 60
    ),
}

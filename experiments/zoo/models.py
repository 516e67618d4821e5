"""Small forms of well-known architectures. Each can be made wider or deeper, as its own rival."""

import math
from dataclasses import dataclass

import torch
import transformers as hf
from torch import Tensor, nn
from torchvision import models, ops
from torchvision.models.convnext import CNBlockConfig
from torchvision.models.efficientnet import MBConvConfig
from torchvision.models.mobilenetv3 import InvertedResidualConfig
from torchvision.models.regnet import BlockParams


@dataclass(frozen=True)
class Size:
    shape: tuple[int, ...]  # of an example
    classes: int
    wider: float = 1.0
    deeper: int = 0  # more blocks

    def __call__(self, channels: int) -> int:
        return math.ceil(channels * self.wider / 4) * 4


def resnet(size: Size, widths: list[int]) -> nn.Module:
    config = hf.ResNetConfig(
        num_channels=size.shape[0],
        embedding_size=size(widths[0]),
        hidden_sizes=list(map(size, widths)),
        depths=[1] * (len(widths) - 1) + [1 + size.deeper],
        layer_type="basic",
        num_labels=size.classes,
    )
    return hf.ResNetForImageClassification(config)


def vgg(size: Size, widths: list[int], norm: bool = True) -> nn.Module:
    plan = [each for width in widths for each in (size(width), "M")]
    features = models.vgg.make_layers(plan + plan[-2:-1] * size.deeper, norm)
    features[0] = nn.Conv2d(size.shape[0], plan[0], 3, padding=1)
    positions = (size.shape[1] >> len(widths)) ** 2
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(plan[-2] * positions, size.classes))


def lenet(size: Size) -> nn.Module:
    first, second, third, fourth = (round(each * size.wider) for each in (6, 16, 120, 84))
    return nn.Sequential(
        *(nn.Conv2d(size.shape[0], first, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(first, second, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(ops.Conv2dNormActivation(second, second, norm_layer=None) for _ in range(size.deeper)),
        nn.Flatten(),
        ops.MLP(second * 25, [third, fourth, size.classes]),
    )


def densenet(size: Size, growth: int, blocks: tuple[int, ...]) -> nn.Module:
    layers = tuple(each + size.deeper for each in blocks)
    return models.DenseNet(size(growth), layers, size(2 * growth), 2, num_classes=size.classes)


def shufflenet(size: Size, widths: list[int]) -> nn.Module:
    return models.ShuffleNetV2([1 + size.deeper, 1, 1], list(map(size, widths)), size.classes)


def efficientnet(size: Size, width: int) -> nn.Module:
    first, second = size(width), size(2 * width)
    blocks = [
        MBConvConfig(2, 3, 2, first, first, 1),
        MBConvConfig(2, 3, 2, first, second, 1 + size.deeper),
    ]
    return models.EfficientNet(blocks, 0.1, 0, size.classes, last_channel=2 * second)


def mobilenet(size: Size, width: int) -> nn.Module:
    blocks = [[2, size(width), 1, 2], [2, size(2 * width), 1 + size.deeper, 2]]
    return models.MobileNetV2(size.classes, 1.0, blocks)


def regnet(size: Size, widths: list[int]) -> nn.Module:
    count, depths = len(widths), [1] * (len(widths) - 1) + [1 + size.deeper]
    blocks = BlockParams(depths, list(map(size, widths)), [4] * count, [1.0] * count, [2] * count)
    return models.RegNet(blocks, size.classes, size(8))


def convnext(size: Size, width: int) -> nn.Module:
    blocks = [
        CNBlockConfig(size(width), size(2 * width), 1),
        CNBlockConfig(size(2 * width), None, 1 + size.deeper),
    ]
    return models.ConvNeXt(blocks, layer_scale=1.0, num_classes=size.classes)


def vit(size: Size, width: int, layers: int, patch: int) -> nn.Module:
    config = hf.ViTConfig(
        hidden_size=size(width),
        num_hidden_layers=layers + size.deeper,
        num_attention_heads=2,
        intermediate_size=size(2 * width),
        image_size=size.shape[1],
        patch_size=patch,
        num_channels=size.shape[0],
        num_labels=size.classes,
    )
    return hf.ViTForImageClassification(config)


def classifier(size: Size, family: str, widths: list[int], **settings: object) -> nn.Module:
    """One of the transformers library's, with a block in each stage."""
    config = hf.AutoConfig.for_model(
        family,
        hidden_sizes=list(map(size, widths)),
        depths=[1] * (len(widths) - 1) + [1 + size.deeper],
        image_size=size.shape[1],
        num_labels=size.classes,
        **settings,
    )
    return hf.AutoModelForImageClassification.from_config(config)


def mobilenet_v3(size: Size, width: int) -> nn.Module:
    first, second = size(width), size(2 * width)
    plan = [(first, first, "RE", 2), (first, second, "HS", 2)]
    plan += [(second, second, "HS", 1)] * size.deeper
    blocks = [
        InvertedResidualConfig(inputs, 3, 3 * inputs, outputs, True, activation, stride, 1, 1)
        for inputs, outputs, activation, stride in plan
    ]
    return models.MobileNetV3(blocks, 4 * second, size.classes)


def mlp(size: Size, width: int, layers: int, norm: bool = False) -> nn.Module:
    sizes = [size(width)] * (layers + size.deeper) + [size.classes]
    body = ops.MLP(math.prod(size.shape), sizes, nn.BatchNorm1d if norm else None, inplace=False)
    return nn.Sequential(nn.Flatten(), *body)


def m5(size: Size, widths: list[int]) -> nn.Module:
    """Dai and others' M5 for audio, on a spectrogram's frames."""
    channels = [size.shape[0], *map(size, widths + widths[-1:] * size.deeper)]
    blocks = [
        nn.Sequential(
            nn.Conv1d(channels[n], width, 3, padding=1),
            nn.BatchNorm1d(width),
            nn.ReLU(),
            nn.MaxPool1d(2 if n < len(widths) else 1),
        )
        for n, width in enumerate(channels[1:])
    ]
    head = nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(channels[-1], size.classes)
    return nn.Sequential(*blocks, *head)


class Recurrent(nn.Module):
    """It predicts each next token, or else classifies a signal by its mean state."""

    def __init__(self, size: Size, width: int, cell: type[nn.RNNBase]) -> None:
        super().__init__()
        width, self.reads_tokens = size(width), len(size.shape) == 1
        kind, inputs = (
            (nn.Embedding, size.classes) if self.reads_tokens else (nn.Linear, size.shape[0])
        )
        self.embed = kind(inputs, width)
        self.cells = cell(width, width, 1 + size.deeper, batch_first=True)
        self.head = nn.Linear(width, size.classes)

    def forward(self, x: Tensor) -> Tensor:
        states, _ = self.cells(self.embed(x if self.reads_tokens else x.mT))
        return self.head(states if self.reads_tokens else torch.mean(states, 1))


def language_model(
    size: Size, family: str, width: int, layers: int, **settings: object
) -> nn.Module:
    config = hf.AutoConfig.for_model(
        family,
        vocab_size=size.classes,
        hidden_size=size(width),
        intermediate_size=size(2 * width),
        num_hidden_layers=layers + size.deeper,
        num_attention_heads=2,
        max_position_embeddings=size.shape[0],
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
        **settings,
    )
    return hf.AutoModelForCausalLM.from_config(config)

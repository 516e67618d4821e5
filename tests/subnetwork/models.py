"""Small forms of well-known models, and of the ways in which people write their own."""

from functools import cache

import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torchvision.models.resnet import BasicBlock
from torchvision.ops import Conv2dNormActivation

from esper.kasmina.analysis.survey import probe
from esper.kasmina.calls import prediction_of
from esper.kasmina.hosts.networks import TransformerHost
from esper.kasmina.subnetwork.ladder import find_ladder
from esper.seeding import seeded

with seeded(0):
    IMAGES, TOKENS, ROWS = torch.randn(4, 3, 16, 16), torch.randint(50, (4, 8)), torch.randn(4, 20)


def resnet(channels=3, width=32):
    skip = Conv2dNormActivation(width, 2 * width, 1, 2, activation_layer=None)
    return nn.Sequential(
        Conv2dNormActivation(channels, width, stride=2),
        nn.Sequential(BasicBlock(width, width), BasicBlock(width, width)),
        nn.Sequential(BasicBlock(width, 2 * width, 2, skip), BasicBlock(2 * width, 2 * width)),
        nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, 10)),
    )


def mlp(inputs=20, width=128):
    layers = nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(width, 10))


def language_model(family, **settings):
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 50}
    tokens = {"bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        family, max_position_embeddings=16, **sizes | tokens | settings
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def from_timm(name, **settings):
    import timm

    return timm.create_model(name, num_classes=10, **settings)


class Tutorial(nn.Module):
    """Its `view` fixes the second convolution's width, and only that."""

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 64, 3), nn.Conv2d(64, 16, 3)
        self.fc1, self.fc2 = nn.Linear(400, 64), nn.Linear(64, 10)

    def forward(self, x):
        h = F.relu(self.conv2(F.max_pool2d(F.relu(self.conv1(x)), 2)))
        return self.fc2(F.relu(self.fc1(h.view(-1, 400))))


class Mixing(nn.Module):
    """Its code normalises one layer's channels together, before a head that starts at zero."""

    def __init__(self):
        super().__init__()
        self.wide, self.mixed = nn.Linear(20, 256), nn.Linear(256, 64)
        self.head = nn.Linear(64, 10)
        nn.init.zeros_(self.head.weight)

    def forward(self, x):
        return self.head(F.normalize(self.mixed(self.wide(x).relu())))


class Auxiliary(nn.Module):
    """It has a second head, which runs only in training."""

    def __init__(self):
        super().__init__()
        self.wide, self.shared = nn.Linear(20, 256), nn.Linear(256, 64)
        self.head, self.second = nn.Linear(64, 10), nn.Linear(64 + 20, 10)

    def forward(self, x):
        h = self.shared(self.wide(x).relu()).relu()
        return self.head(h) + (self.second(torch.cat([h, x], 1)) if self.training else 0)


class Masking(Mixing):
    """It rules out one class with a huge negative logit."""

    def forward(self, x):
        return super().forward(x).index_fill(1, torch.tensor([0]), -1e9)


class Experts(nn.Module):
    """An example goes through one of two layers, by the sign of its first feature."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(20, 20) for _ in range(2))

    def forward(self, x):
        return x + self.experts[int(x[0, 0] > 0)](x)


class Listing(nn.Module):
    """It calls its blocks through a plain list."""

    def __init__(self):
        super().__init__()
        self.blocks = [BasicBlock(3, 3) for _ in range(4)]
        self.registered = nn.ModuleList(self.blocks)

    def forward(self, x):
        for block in self.blocks:
            x = block(x.relu())
        return x


class WithTeacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = mlp(), mlp().requires_grad_(False)

    def forward(self, x):
        return self.student(x)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(32, 4, 128, batch_first=True, norm_first=True)
        self.tokens, self.head = nn.Embedding(50, 32), nn.Linear(32, 10)
        self.encoder = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)

    def forward(self, x):
        return self.head(self.encoder(self.tokens(x)).mean(1))


_MOBILE = [[1, 16, 1, 1], [4, 24, 2, 2], [4, 32, 2, 2]]
MODELS = {
    "resnet": (resnet, IMAGES),
    "mlp": (mlp, ROWS),
    "mobilenet": (lambda: torchvision.models.MobileNetV2(10, 1.0, _MOBILE), IMAGES),
    "densenet": (lambda: torchvision.models.DenseNet(16, (2, 2), 32, num_classes=10), IMAGES),
    "convnext": (
        lambda: from_timm("convnext_atto", depths=(2, 2, 1, 1), dims=(16, 24, 32, 40)),
        F.interpolate(IMAGES, 32),
    ),
    "vit": (
        lambda: from_timm(
            "vit_tiny_patch16_224", img_size=16, patch_size=8, embed_dim=48, depth=4, num_heads=4
        ),
        IMAGES,
    ),
    "gpt2": (lambda: language_model("gpt2"), TOKENS),
    "llama": (lambda: language_model("llama", intermediate_size=96, num_key_value_heads=2), TOKENS),
    "bert": (lambda: language_model("bert", intermediate_size=256, is_decoder=True), TOKENS),
    "encoder": (Encoder, TOKENS),
    "built_in": (lambda: TransformerHost(50, 8, 32, 4, 4), TOKENS),
    "tutorial": (Tutorial, IMAGES),
    "mixing": (Mixing, ROWS),
    "auxiliary": (Auxiliary, ROWS),
}


@cache
def ladder_of(name):
    build, example = MODELS[name]
    with seeded(0):
        return list(find_ladder(build(), example[:2]))


def answer(model, inputs):
    return prediction_of(probe(model, inputs))


def train_a_little(model, inputs, optimizer=None, batches=3):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(batches):
        output = prediction_of(model.train()(inputs))
        F.mse_loss(output, torch.randn_like(output)).backward()
        optimizer.step()
        optimizer.zero_grad()

"""Builds the models that a learning rate easily gets wrong: pretrained, resumed, wide, unscaled."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import pandas as pd
import torch
import torch.nn.functional as F
import transformers as hf
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision import models, ops

from esper.files import data_folder
from esper.kasmina.calls import evaluating
from esper.tasks.custom import Pairs
from esper.tasks.default_optimizer import DefaultOptimizer
from esper.tasks.task import Batch
from experiments.defaults.plain_loop import cross_entropy_of, endless, train
from experiments.zoo import models as zoo
from experiments.zoo.data import load
from experiments.zoo.entries import CHOOSING, Entry
from experiments.zoo.growing import accuracy, built

MINILM, DISTILGPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"


@torch.no_grad()
def mean_loss(model: nn.Module, split: Pairs) -> float:
    """Return the cross-entropy on a small split."""
    with evaluating(model):
        return cross_entropy_of(model, (split.inputs, split.targets)).item()


class Start(NamedTuple):
    """Holds a model as a user would hand it over, with its data, its loss and its score."""

    model: nn.Module
    train: Pairs
    scored: Pairs
    batch_size: int
    loss: Callable[[nn.Module, Batch], Tensor] = cross_entropy_of
    score: Callable[[nn.Module, Pairs], float] = accuracy


def fresh(entry: Entry, rng_seed: int) -> Start:
    """Build a model of the zoo, to be scored on the split that is kept for choices."""
    data = load(entry.data)
    return Start(built(entry, rng_seed), data.train, data.choosing, data.batch_size)


def resumed(name: str, rng_seed: int) -> Start:
    """Build a model of the zoo that has already had a whole run of 800 batches."""
    start = fresh(CHOOSING[name], rng_seed)
    batches = endless(start.train, start.batch_size, rng_seed + 1000)
    train(start.model, DefaultOptimizer(0.01), partial(start.loss, start.model), batches, 800)
    return start


def wide(data: str, build: Callable[[zoo.Size], nn.Module], rng_seed: int) -> Start:
    """Build a fresh model that is much wider than those of the zoo."""
    start = fresh(Entry(data, build, 0), rng_seed)
    return start._replace(scored=start.scored[: 300 if data == "tinystories" else 2000])


def unscaled_regression(_rng_seed: int) -> Start:
    """Build an MLP that predicts one band of the satellite table, scaled to lie near 2,000."""
    table = pd.read_csv(data_folder(None) / "tables" / "satellite.csv").iloc[:4435, :36]
    rows = torch.tensor(table.sample(frac=1, random_state=0).to_numpy()).float()
    inputs = torch.cat([rows[:, :17], rows[:, 18:]], 1)
    pairs = Pairs((inputs - inputs.mean(0)) / inputs.std(0), 25 * rows[:, 17:18])

    def loss(model: nn.Module, batch: Batch) -> Tensor:
        return F.mse_loss(model(batch[0]), batch[1])

    def rmse(model: nn.Module, split: Pairs) -> float:
        return loss(model, (split.inputs, split.targets)).item() ** 0.5

    return Start(ops.MLP(35, [32, 32, 1]), pairs[800:], pairs[:800], 64, loss, rmse)


def resnet18(_rng_seed: int) -> Start:
    """Build an ImageNet ResNet-18 with a new head for CIFAR-10."""
    model, data = models.resnet18(), load("cifar10")
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    model.fc = nn.Linear(model.fc.in_features, data.classes)
    return Start(nn.Sequential(nn.Upsample(48), model), data.train, data.choosing[:1000], 16)


class LoRA(nn.Module):
    """Adds a low-rank adapter, at first zero, to a frozen linear layer."""

    def __init__(self, base: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        """Return the frozen layer's output plus the adapter's."""
        return self.base(x) + self.up(self.down(x))


def minilm(_rng_seed: int, lora: bool = False) -> Start:
    """Build MiniLM with a new head that tells in which third of its story a passage lies."""
    model = hf.AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=3)
    if lora:
        for layer in model.bert.requires_grad_(False).encoder.layer:
            attention = layer.attention.self
            attention.query, attention.value = LoRA(attention.query), LoRA(attention.value)
    tokenizer, rows, thirds = hf.AutoTokenizer.from_pretrained(MINILM), [], []
    for story in _stories():
        sentences = re.split(r"(?<=[.!?])\s+", story)
        for third, first in enumerate((1, len(sentences) // 2, len(sentences) - 3)):
            rows.append(" ".join(sentences[first : first + 3]))
            thirds.append(third)
    tokens = tokenizer(rows, max_length=16, truncation=True, padding=True, return_tensors="pt")
    pairs = Pairs(tokens["input_ids"], torch.tensor(thirds))
    return Start(model, pairs[600:], pairs[:600], 8)


def distilgpt2(_rng_seed: int) -> Start:
    """Build DistilGPT2, head and all, to be fine-tuned on stories."""
    text = "\n".join(_stories()[:200])
    tokens = torch.tensor(hf.AutoTokenizer.from_pretrained(DISTILGPT2)(text)["input_ids"])
    windows = tokens.unfold(0, 33, 33)
    pairs = Pairs(windows[:, :-1], windows[:, 1:])
    model = hf.AutoModelForCausalLM.from_pretrained(DISTILGPT2)
    return Start(model, pairs[200:], pairs[:200:8], 2, score=mean_loss)


@cache
def _stories() -> list[str]:
    path = min((data_folder(None) / "tinystories").glob("TinyStories*.txt"))
    with path.open(encoding="utf-8") as file:
        return [each.strip() for each in file.read(1_500_000).split("<|endoftext|>")[:-1]]


def _resnet18(size: zoo.Size) -> nn.Module:
    return models.resnet18(num_classes=size.classes)


_WIDE_MLP = partial(zoo.mlp, width=512, layers=3)
_WIDE_GPT2 = partial(zoo.language_model, family="gpt2", width=128, layers=2)
_SMALL, _LARGE = (1e-4, 1e-3, 0.003, 0.01), (1e-4, 1e-3)
# Each with its budget in batches, and the fixed learning rates to compare with.
STARTS: dict[str, tuple[Callable[[int], Start], int, tuple[float, ...]]] = {
    "regression near 2,000 (RMSE)": (unscaled_regression, 800, (0.003, 0.01, 0.03, 0.1, 0.3)),
    "resumed deep_mlp/letter": (partial(resumed, "deep_mlp/letter"), 800, _SMALL),
    "resumed vgg/cifar10": (partial(resumed, "vgg/cifar10"), 400, (1e-4, 0.003)),
    "fresh MLP, 512 wide": (partial(wide, "letter", _WIDE_MLP), 800, _SMALL[1:]),
    "fresh GPT-2, 48 wide": (
        partial(wide, "tinystories", partial(_WIDE_GPT2, width=48)),
        400,
        _SMALL[1:3],
    ),
    "fresh GPT-2, 128 wide": (partial(wide, "tinystories", _WIDE_GPT2), 400, _SMALL[1:3]),
    "fresh ResNet-18": (partial(wide, "cifar10", _resnet18), 200, (0.001,)),
    "ResNet-18, new head": (resnet18, 100, _LARGE),
    "MiniLM, new head": (minilm, 100, _LARGE),
    "MiniLM, LoRA": (partial(minilm, lora=True), 100, (1e-4, 0.003)),
    "DistilGPT2, 20 batches (loss)": (distilgpt2, 20, _LARGE),
    "DistilGPT2, 4 batches (loss)": (distilgpt2, 4, _LARGE),
}

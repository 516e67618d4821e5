"""This module lists the users' models that are timed, each with its batches and its length."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import timm
import torch
import torchvision
import transformers
from torch import nn
from torchvision.models.mobilenetv2 import InvertedResidual
from torchvision.ops import Conv2dNormActivation

from esper.files import data_folder
from esper.seeding import seeded
from experiments.benchmarks.careful_loop import Batch, Workload
from experiments.benchmarks.timing import Options
from experiments.standard.entries import mlp, plain_cnn, resnet18, resnet20
from experiments.zoo.data import load

DISTILGPT2, MINILM = "distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"
Batches = Callable[[int], tuple[list[Batch], list[Batch]]]  # that many to train on; the validation


class Entry(NamedTuple):
    """Says how to build a workload's model and batches, and how long it trains by default."""

    build: Callable[[], nn.Module]
    batches: Batches
    steps: int
    batches_per_step: int
    lr: float = Workload.lr


def mobilenet() -> nn.Module:
    """Return a MobileNetV2 for 32×32 images, whose blocks pass on up to 64 channels."""
    plan = [(16, 16, 1, 1), (16, 24, 2, 4), (24, 24, 1, 4), (24, 32, 2, 4), (32, 32, 1, 4)]
    plan += [(32, 64, 2, 4), (64, 64, 1, 4)]
    return nn.Sequential(
        Conv2dNormActivation(3, 16, activation_layer=nn.ReLU6),
        *(InvertedResidual(*each) for each in plan),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    )


def tiny_bert() -> nn.Module:
    """Return an untrained classifier of MiniLM's tokens, with two narrow layers."""
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.BertConfig(num_hidden_layers=2, **sizes)
    return transformers.BertForSequenceClassification(config)


def pairs(name: str, size: int, count: int) -> tuple[list[Batch], list[Batch]]:
    """Return batches of one of the zoo's data sets, and two more to validate on."""
    data = load(name)
    held = data.validation[: 2 * size]
    validation = zip(held.inputs.split(size), held.targets.split(size), strict=True)
    return list(map(tuple, islice(data.train_loader(size), count))), list(validation)


def stories(model: str, shape: tuple[int, int], held: int, count: int) -> tuple[list, list]:
    """Return batches of TinyStories in a model's tokens, and `held` more to validate on.

    A language model's labels are the tokens. A classifier's say whether a text mentions Lily.
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    text = min((data_folder(None) / "tinystories").glob("*.txt")).open(encoding="utf-8")
    needed = (count + held) * shape[0] * shape[1]
    with text:
        tokens = tokenizer(text.read(8 * needed), verbose=False)["input_ids"][:needed]
    lily = tokenizer.convert_tokens_to_ids("lily")
    batches = [
        {"input_ids": ids, "labels": ids if model == DISTILGPT2 else (ids == lily).any(1).long()}
        for ids in torch.tensor(tokens).view(-1, *shape)
    ]
    return batches[held:], batches[:held]


cifar, sentences = partial(pairs, "cifar10"), partial(stories, MINILM, (8, 32), 8)
WORKLOADS = {
    "plain_cnn": Entry(partial(plain_cnn, 32, 64, 64), partial(cifar, 64), 5, 40),
    "resnet20": Entry(partial(resnet20, stem_stride=1), partial(cifar, 64), 5, 15),
    "mobilenet": Entry(mobilenet, partial(cifar, 64), 5, 25),
    "resnet18": Entry(resnet18, partial(cifar, 64), 5, 6),
    "mlp": Entry(partial(mlp, 3072, 512, 512, 10), partial(cifar, 64), 10, 70),
    "vit": Entry(
        partial(
            timm.create_model, "vit_tiny_patch16_224", num_classes=10, img_size=32, patch_size=8
        ),
        partial(cifar, 32),
        5,
        8,
    ),
    "distilgpt2": Entry(
        partial(transformers.AutoModelForCausalLM.from_pretrained, DISTILGPT2),
        partial(stories, DISTILGPT2, (4, 64), 1),
        2,
        5,
        5e-5,
    ),
    "small_mlp": Entry(partial(mlp, 16, 160, 160, 26), partial(pairs, "letter", 64), 10, 250),
    "regnet": Entry(
        partial(torchvision.models.regnet_y_400mf, num_classes=10), partial(cifar, 64), 8, 6
    ),
    "tiny_bert": Entry(tiny_bert, sentences, 10, 25),
    "minilm": Entry(
        partial(transformers.AutoModelForSequenceClassification.from_pretrained, MINILM),
        sentences,
        5,
        10,
        5e-5,
    ),
}
SMALL_AND_LARGE = "small_mlp", "regnet"  # for the table of interfaces; nothing is tuned to them


def chosen_workloads(options: Options, names: Iterable[str]) -> Iterator[tuple[str, Workload]]:
    """Yield the name and the workload of each of some models that the options select."""
    return ((name, workload(name, options.length)) for name in options.chosen(names))


def workload(name: str, length: float) -> Workload:
    """Build a model and its batches. `length` is a factor on the batches of each step."""
    entry = WORKLOADS[name]
    with seeded(0):
        per_step = max(round(length * entry.batches_per_step), 1)
        work = Workload(
            entry.build(), *entry.batches(entry.steps * per_step), entry.steps, entry.lr
        )
    return work.with_steps(entry.steps, per_step)  # a small data set is gone over several times

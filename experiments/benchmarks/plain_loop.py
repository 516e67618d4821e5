"""This is the benchmark's baseline: the loop that a user would write without Esper."""

import time
from itertools import chain, islice, repeat

import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from esper.simic.scenario import Scenario
from esper.tasks.images.data import Images
from esper.tolaria.controller import lr_factor


class Pictures(Dataset):
    """This dataset transforms PIL images from an array in memory, as torchvision's CIFAR10 does."""

    def __init__(self, images: Images, transform: transforms.Compose) -> None:
        self.pixels, self.labels = images.pixels.numpy(), images.labels.tolist()
        self.transform = transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def samples_a_second(scenario: Scenario, loader_workers: int, threads: int) -> float:
    """Train one ungrown host for an episode, and return the training samples a second."""
    torch.set_num_threads(threads)
    task, steps = scenario.task, scenario.config.episode_length
    settings = task.config
    as_tensor = [transforms.ToTensor(), transforms.Normalize(task.mean / 255, task.std / 255)]
    crop = transforms.RandomCrop(32, padding=settings.shift, padding_mode="edge")

    def loader(images: Images, *augmentations: nn.Module, **options: object) -> DataLoader:
        pictures = Pictures(images, transforms.Compose([*augmentations, *as_tensor]))
        persistent = loader_workers > 0
        return DataLoader(
            pictures, num_workers=loader_workers, persistent_workers=persistent, **options
        )

    flip = transforms.RandomHorizontalFlip()
    training = loader(task.train, crop, flip, batch_size=task.batch_size, shuffle=True)
    each_step, at_the_end = (
        loader(x, batch_size=100) for x in (task.step_validation, task.validation)
    )
    batches = chain.from_iterable(repeat(training))

    host = task.build_host()
    model = nn.Sequential(*host.blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), host.head)
    optimizer = torch.optim.SGD(model.parameters(), settings.lr, settings.momentum)
    for data in (batches, each_step, at_the_end):  # start the loaders' workers off the clock
        next(iter(data))

    started = time.perf_counter()
    validate(model, each_step)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = settings.lr * lr_factor(step, steps)
        model.train()
        for images, labels in islice(batches, task.batches_per_step):
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()
        validate(model, each_step)
    validate(model, at_the_end)
    return steps * task.batches_per_step * task.batch_size / (time.perf_counter() - started)


@torch.no_grad()
def validate(model: nn.Module, loader: DataLoader) -> tuple[float, float]:
    """Return the summed loss and the number of correct predictions."""
    model.eval()
    loss = correct = 0.0
    for images, labels in loader:
        logits = model(images)
        loss += F.cross_entropy(logits, labels, reduction="sum").item()
        correct += (logits.argmax(1) == labels).sum().item()
    return loss, correct

"""This benchmark times `esper.grow` on a ResNet-18 against a plain PyTorch loop, on a GPU.

It needs no data set: each class is a fixed pattern in noise. Both sides train for the same epochs
and validate 25 times. The plain loop has its channels last and a fused optimizer.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import resnet18

import esper
from experiments.tables import print_table

BATCH_SIZE, BATCHES, VALIDATIONS = 128, 100, 25
Batches = list[tuple[Tensor, Tensor]]


def patterns(size: int, device: str) -> tuple[Batches, Batches]:
    """Return training and validation batches of images of that size, on the device."""
    generator = torch.Generator(device).manual_seed(0)
    classes = torch.randn(10, 3, size, size, device=device, generator=generator)

    def batch() -> tuple[Tensor, Tensor]:
        labels = torch.randint(10, (BATCH_SIZE,), device=device, generator=generator)
        noise = torch.randn(BATCH_SIZE, 3, size, size, device=device, generator=generator)
        return 0.2 * classes[labels] + noise, labels

    return [batch() for _ in range(BATCHES)], [batch() for _ in range(4)]


def plain_loop(model: nn.Module, train: Batches, val: Batches, epochs: int, mixed: bool) -> None:
    """Train as a careful engineer would without Esper."""
    model.to(memory_format=torch.channels_last)
    optimizer, total = torch.optim.AdamW(model.parameters(), 1e-3, fused=True), epochs * len(train)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total)
    autocast = partial(torch.autocast, train[0][0].device.type, torch.bfloat16, mixed)
    for number, (images, labels) in enumerate(train * epochs, 1):
        with autocast():
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if number % (total // VALIDATIONS) == 0:
            model.eval()
            with torch.no_grad(), autocast():
                sum((model(x).argmax(1) == y).sum() for x, y in val).item()
            model.train()


def seconds_of(train: Callable[[nn.Module], object], device: str) -> float:
    """Return the wall time that it takes to train a new model."""
    torch.manual_seed(0)
    model, started = resnet18(num_classes=10).to(device), time.perf_counter()
    train(model)
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - started


def main(device: str, sizes: list[int], epochs: int, tries: int) -> None:
    """Print `grow`'s time as a multiple of the plain loop's, by image size and precision."""
    rows = []
    for size in sizes:
        train, val = patterns(size, device)
        for precision in ("32", "bf16-mixed"):
            loaders = {"train_loader": train, "val_loader": val}
            grow = partial(esper.grow, **loaders, epochs=epochs, precision=precision, quiet=True)
            fused = partial(torch.optim.AdamW, lr=1e-3, fused=True)
            sides = [
                partial(plain_loop, train=train, val=val, epochs=epochs, mixed=precision != "32"),
                grow,
                partial(grow, policy="never", optimizer=fused),
                partial(grow, policy="never", optimizer=fused, deterministic=False),
            ]
            seconds_of(partial(sides[0], epochs=1), device)  # the libraries warm up
            seconds_of(partial(grow, epochs=0.25), device)
            turns = [[seconds_of(side, device) for side in sides] for _ in range(tries)]
            plain, *others = map(median, zip(*turns, strict=True))
            ratios = (f"{each / plain:.2f} ×" for each in others)
            rows.append([size, precision, f"{plain:.1f} s", *ratios])
    columns = "default grow", "never growing, with the same AdamW", "and deterministic=False"
    print_table(["pixels", "precision", "plain loop", *columns], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--sizes", type=int, nargs="+", default=[64, 224])
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--tries", type=int, default=3)
    main(**vars(parser.parse_args()))

"""This module loads CIFAR-10, the digits, torchvision's sets or a user's images as a task."""

from dataclasses import replace

import torch

from esper.config import TaskConfig
from esper.files import data_folder
from esper.tasks.images import cifar
from esper.tasks.images.data import Images, hold_out, resized
from esper.tasks.images.finding import find_images
from esper.tasks.images.splits import Found, three_splits
from esper.tasks.images.task import ImageTask, image_task
from esper.tasks.images.vision_sets import read_vision_set
from esper.tasks.splitting import held_out_size, origins

DIGITS_TEST_SIZE = 360


def cifar10(config: TaskConfig) -> ImageTask:
    """Build the task of classifying CIFAR-10."""
    return _built_in(config, *cifar.load_cifar10(data_folder(config.data_dir)), cifar.CLASSES)


def digits(config: TaskConfig) -> ImageTask:
    """Build the task of classifying scikit-learn's 1,797 handwritten 8×8 digits."""
    return _built_in(config, *_load_digits(), tuple("0123456789"))


def vision_set(config: TaskConfig) -> ImageTask:
    """Build the task of classifying the torchvision data set that `task.name` names."""
    return _from_found(config, read_vision_set(config.name, data_folder(config.data_dir)))


def users_images(config: TaskConfig) -> ImageTask:
    """Build the task of classifying a user's own images."""
    found, sources = find_images(config)
    task = _from_found(config, found, finds_copies=True)
    return replace(task, summary=task.summary + origins(sources))


def _built_in(
    config: TaskConfig, train: Images, test: Images, classes: tuple[str, ...]
) -> ImageTask:
    splits = (*hold_out(train, config.val_size or held_out_size(len(train))), test)
    train, validation, test = resized(splits, config.image_size)
    return image_task(config, train, validation, test, classes)


def _from_found(config: TaskConfig, found: Found, finds_copies: bool = False) -> ImageTask:
    splits, classes = three_splits(found, config, finds_copies)
    train, validation, test = resized(splits, config.image_size)
    return image_task(config, train, validation, test, classes)


def _load_digits() -> tuple[Images, Images]:
    """Return the digits' training images and test images."""
    from sklearn import datasets  # slow to import, and only this data set needs it

    digits = datasets.load_digits()
    pixels = (torch.from_numpy(digits.images) * 15).to(torch.uint8)  # grey levels 0 to 16
    return hold_out(
        Images(pixels[..., None], torch.from_numpy(digits.target).long()), DIGITS_TEST_SIZE
    )

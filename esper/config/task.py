"""`task.`: the data, and how a host trains on it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from esper.config.host import HostConfig
from esper.config.schema import Settings, setting
from esper.errors import ConfigError
from esper.files import full_path

VISION_SETS = ("CIFAR100", "MNIST", "FashionMNIST", "SVHN")
NAMED_SETS = ("cifar10", "digits", "torchvision", "tinystories", "assorted")
FILE_KEYS = ("train", "val", "test", "labels")


def _inside(help: str) -> Any:
    """A path that may be relative to `task.path`."""
    return setting(None, help, path=True, relative=True)


@dataclass
class TaskConfig(Settings):
    prefix: ClassVar[str] = "task."
    dataset: str = setting(
        "cifar10",
        "cifar10, digits, images, torchvision, tinystories, text, table, assorted, or your own.",
    )
    data_dir: str | None = setting(
        None, "Where named data sets are; null means $ESPER_DATA, else a user cache.", path=True
    )
    path: str | None = setting(None, "images, text, table: your file or folder.", path=True)
    train: str | None = _inside("The training split, if its name does not tell.")
    val: str | None = _inside("The validation split; null finds it by name, or cuts one.")
    test: str | None = _inside("The test split; null finds it by name, or cuts one.")
    labels: str | None = _inside("task=images: a table of file names and classes.")
    label: str | None = setting(None, "A table's column of labels; for images, null finds it.")
    regression: bool | None = setting(
        None, "table: the label is a quantity; null is classes, unless it looks like one."
    )
    categorical: list[str] | None = setting(None, "table: columns of numbers to take as text.")
    drop: list[str] | None = setting(None, "A table's columns to leave out.")
    name: str | None = setting(None, "task=torchvision: the data set.", choices=VISION_SETS)
    host: HostConfig = field(default_factory=HostConfig)
    batch_size: int = setting(32, "Examples in a minibatch.", within=(2, 8192))
    batches_per_step: int | None = setting(
        32, "Minibatches between two decisions; null is a whole epoch.", within=(1, 100_000)
    )
    val_size: int | None = setting(
        5000, "Validation examples, which score an episode; null suits the set.", within=(1, 10**6)
    )
    step_val_size: int = setting(
        500, "How many of those are also scored after every step.", within=(1, 10**6)
    )
    image_size: int | None = setting(
        None, "images: resize to this square; null is the usual size, up to 64.", within=(1, 1024)
    )
    flip: bool = setting(True, "images: mirror half of them in training.")
    shift: int = setting(2, "images: move them by up to this many pixels.", within=(0, 64))
    vocab_size: int = setting(512, "text: the most tokens in the BPE.", within=(257, 65_535))
    context: int = setting(32, "text: tokens in an example.", within=(2, 8192))
    optimizer: str = setting("sgd", "For the host and its seeds.", choices=("sgd", "adamw"))
    lr: float = setting(0.05, "Its rate, which decays over the second half.", within=(1e-8, 1e6))
    momentum: float = setting(0.9, "SGD's momentum, or AdamW's first beta.", within=(0, 0.9999))
    weight_decay: float | None = setting(
        None, "Its weight decay; null is 0 for SGD, and 0.01 for AdamW.", within=(0, 10)
    )
    kwargs: dict[str, Any] = setting({}, "A task of your own: its settings.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("path", *FILE_KEYS, "label"):
            if getattr(self, key) and self.dataset in NAMED_SETS:
                raise ConfigError(f"task.{key} needs task=images, task=text or task=table.")
        if self.labels and self.dataset in ("text", "table"):
            raise ConfigError("task.labels needs task=images.")
        for key in ("label", "drop"):
            if getattr(self, key) and self.dataset in (*NAMED_SETS, "text"):
                raise ConfigError(f"task.{key} needs task=table or task=images.")
        for key in ("regression", "categorical"):
            if getattr(self, key) and self.dataset in (*NAMED_SETS, "images", "text"):
                raise ConfigError(f"task.{key} needs task=table.")
        for key in FILE_KEYS:
            if value := getattr(self, key):
                setattr(self, key, str(self._located(value)))
        if self.name and self.dataset != "torchvision":
            raise ConfigError("task.name needs task=torchvision.")

    def _located(self, name: str) -> Path:
        """In `task.path` if it is there, or else as any path. It may name arrays in an `.npz`."""
        plain, root = full_path(name), Path(self.path or "")
        if not self.path or not (root.is_dir() or root.suffix.lower() == ".npz"):
            return plain
        inside = full_path(root / name)
        return plain if plain.exists() and not inside.exists() else inside

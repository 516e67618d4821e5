"""The `task.` settings choose the data, the host (the model being trained), and how it trains."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from esper.config.registry import Part
from esper.config.schema import Settings, setting
from esper.errors import ConfigError
from esper.files import full_path

VISION_SETS = ("CIFAR100", "MNIST", "FashionMNIST", "SVHN")
NAMED_SETS = ("cifar10", "digits", "torchvision", "tinystories", "assorted")
FILE_KEYS = ("train", "val", "test", "labels")


@dataclass
class HostConfig(Part):
    """These settings give the architecture of the host, the model that is trained and grown."""

    prefix: ClassVar[str] = "task.host."
    built_in: ClassVar[str] = "esper.default_host"
    width: int | None = setting(
        None,
        "The first block's width, which a CNN doubles up to four times; null is 8 for images, "
        "else 32.",
        within=(1, 2048),
    )
    depth: int | None = setting(
        None, "The number of blocks; null is the length of the lists below, or 3.", within=(3, 64)
    )
    channels: list[int] | None = setting(
        None, "images, table: each block's own width.", within=(1, 2048)
    )
    kernels: list[int] | None = setting(
        None, "images: each block's kernel size; null is 3.", choices=(1, 3, 5, 7)
    )
    pools: list[int] | None = setting(
        None, "images: each block's pooling, 1 for none; null halves down to 4.", choices=(1, 2)
    )
    norm: bool = setting(True, "images, table: put a batch norm in each block.")
    heads: int = setting(2, "text: attention heads in each block.", within=(1, 256))
    mlp_ratio: int = setting(4, "text: how much wider a block's MLP is; 0 is none.", within=(0, 64))
    _target_: str | None = setting(built_in, "What builds the host, such as my.module.Net.")
    kwargs: dict[str, Any] = setting({}, "Keyword arguments for your own _target_.")
    slots: list[str] | None = setting(
        None, "The submodules of your own _target_ to grow on; null chooses them."
    )
    flatten: bool = setting(
        False, "images: flatten the last map for the head; else it is averaged."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        lengths = {len(each) for each in (self.channels, self.kernels, self.pools) if each}
        if len(lengths | {self.blocks}) > 1 or not 3 <= self.blocks <= 64:
            raise ConfigError(
                "task.host.channels, task.host.kernels and task.host.pools must be equally long, "
                "with one entry for each of task.host.depth blocks, from 3 to 64."
            )
        if self.width and self.channels:
            raise ConfigError(
                "task.host.channels sets the widths, so task.host.width must be null."
            )
        if self.slots and self.is_built_in:
            raise ConfigError("task.host.slots needs a task.host._target_ of your own.")

    @property
    def blocks(self) -> int:
        """Return the model's number of blocks, from `depth` or the per-block lists' length."""
        return self.depth or len(self.channels or self.kernels or self.pools or ()) or 3


def _split_path(help: str) -> Any:
    """Declare a path setting that may be relative to `task.path`."""
    return setting(None, help, path=True, relative=True)


@dataclass
class TaskConfig(Settings):
    """These settings choose the data set, the model to train, and its optimizer and batches."""

    prefix: ClassVar[str] = "task."
    dataset: str = setting(
        "cifar10",
        "cifar10, digits, images, torchvision, tinystories, text, table, assorted, recorded, "
        "or your own.",
    )
    data_dir: str | None = setting(
        None, "Where named data sets are; null means $ESPER_DATA, else a user cache.", path=True
    )
    path: str | None = setting(
        None, "images, text, table, recorded: your file or folder.", path=True
    )
    train: str | None = _split_path("The training split's file or folder; null finds it by name.")
    val: str | None = _split_path(
        "The validation split; null finds it by name, or holds out examples."
    )
    test: str | None = _split_path("The test split; null finds it by name, or holds out examples.")
    labels: str | None = _split_path("task=images: a table of file names and classes.")
    label: str | None = setting(None, "A table's column of labels; for images, null finds it.")
    regression: bool | None = setting(
        None,
        "table: whether the label is a quantity and not a class; null decides from its values.",
    )
    categorical: list[str] | None = setting(None, "table: numeric columns to treat as categories.")
    numeric: list[str] | None = setting(
        None, "table: columns to use as quantities, though they look like codes or row numbers."
    )
    missing: list[str] | None = setting(
        None, "table: more texts that stand for a missing number, date or label."
    )
    decimal: str | None = setting(
        None,
        "table: the decimal mark of a number such as 1.234, where the table leaves a doubt.",
        choices=("point", "comma"),
    )
    day_first: bool | None = setting(
        None, "table: whether 01/02/2024 is the first of February, where the table leaves a doubt."
    )
    drop: list[str] | None = setting(None, "A table's columns to leave out.")
    read_as: str | None = setting(
        None,
        "images, table: read and split the data as that release did. Its runs keep this.",
        choices=("0.2.0",),
    )
    name: str | None = setting(None, "task=torchvision: the data set.", choices=VISION_SETS)
    host: HostConfig = field(default_factory=HostConfig)
    batch_size: int = setting(32, "Examples in a minibatch.", within=(2, 8192))
    batches_per_step: int | None = setting(
        32, "Minibatches between two decisions; null is a whole epoch.", within=(1, 100_000)
    )
    val_size: int | None = setting(
        5000,
        "Validation examples that score an episode; null is by the data's size.",
        within=(1, 10**6),
    )
    step_val_size: int = setting(
        500, "How many validation examples are scored after every step.", within=(1, 10**6)
    )
    image_size: int | None = setting(
        None, "images: resize to this square; null is the usual size, up to 64.", within=(1, 1024)
    )
    flip: bool = setting(True, "images: flip training images horizontally at random.")
    shift: int = setting(
        2, "images: shift training images by up to this many pixels.", within=(0, 64)
    )
    vocab_size: int = setting(
        512, "text: the largest size of the BPE vocabulary.", within=(257, 65_535)
    )
    context: int = setting(32, "text: tokens in an example.", within=(2, 8192))
    optimizer: str = setting(
        "sgd", "The optimizer of the host and its seeds.", choices=("sgd", "adamw")
    )
    lr: float = setting(
        0.05,
        "The learning rate, which decays over the second half of an episode.",
        within=(1e-8, 1e6),
    )
    momentum: float = setting(0.9, "SGD's momentum, or AdamW's first beta.", within=(0, 0.9999))
    weight_decay: float | None = setting(
        None, "The weight decay; null is 0 for SGD, and 0.01 for AdamW.", within=(0, 10)
    )
    kwargs: dict[str, Any] = setting({}, "Keyword arguments for a task of your own.")
    class_counts: list[int] | None = setting(
        None,
        "images: in esper-train, each group keeps one of these numbers of random classes.",
        within=(2, 10**6),
    )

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
        for key in ("regression", "categorical", "numeric", "missing", "decimal", "day_first"):
            if getattr(self, key) and self.dataset in (*NAMED_SETS, "images", "text"):
                raise ConfigError(f"task.{key} needs task=table.")
        for key in FILE_KEYS:
            if value := getattr(self, key):
                setattr(self, key, str(self._located(value)))
        if self.name and self.dataset != "torchvision":
            raise ConfigError("task.name needs task=torchvision.")

    def _located(self, name: str) -> Path:
        """Return a data file's path, looking first inside `task.path` (a folder or an `.npz`)."""
        given, root = full_path(name), Path(self.path or "")
        if not self.path or not (root.is_dir() or root.suffix.lower() == ".npz"):
            return given
        inside = full_path(root / name)
        return given if given.exists() and not inside.exists() else inside

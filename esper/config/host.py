"""`task.host.`: the network that grows."""

from dataclasses import dataclass
from typing import Any, ClassVar

from esper.config.parts import Part
from esper.config.schema import setting
from esper.errors import ConfigError


@dataclass
class HostConfig(Part):
    prefix: ClassVar[str] = "task.host."
    built_in: ClassVar[str] = "esper.default_host"
    width: int | None = setting(
        None,
        "Of the first block; a CNN doubles it up to four times. null is 8 for images, else 32.",
        within=(1, 2048),
    )
    depth: int | None = setting(
        None, "Blocks; null is the length of the lists below, or 3.", within=(3, 64)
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
    kwargs: dict[str, Any] = setting({}, "Your _target_: its keyword arguments.")
    slots: list[str] | None = setting(None, "Your _target_: the submodules to grow on; null picks.")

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
        return self.depth or len(self.channels or self.kernels or self.pools or ()) or 3

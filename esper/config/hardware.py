"""`hardware.`: where and how episodes run."""

from dataclasses import dataclass
from typing import ClassVar

from esper.config.schema import Settings, setting


@dataclass
class HardwareConfig(Settings):
    prefix: ClassVar[str] = "hardware."
    backend: str = setting(
        "auto", "Where environments run.", choices=("auto", "cpu", "cuda", "multi_gpu", "ray")
    )
    workers: int | None = setting(
        None, "Worker processes; null is one for each usable core, or GPU.", within=(1, 1024)
    )
    devices: list[str] | None = setting(None, "Devices to spread the environments over.")
    address: str | None = setting(None, "ray: the cluster to join; null starts a local one.")
    amp: bool = setting(False, "Train hosts in mixed precision.")
    amp_dtype: str = setting(
        "auto",
        "The low precision; auto is bfloat16, or float16 on a GPU without it.",
        choices=("auto", "float16", "bfloat16"),
    )
    compile: bool = setting(False, "Pass hosts and Tamiyo's network through torch.compile.")
    hang_seconds: float = setting(
        900.0, "A worker process that takes this long over a step is replaced.", within=(1, 1e6)
    )
    kernels: str = setting(
        "auto",
        "Esper's fused CPU kernels, or PyTorch's; auto is fused where they can be had.",
        choices=("auto", "fused", "torch"),
    )
    deterministic: bool = setting(
        True, "On a GPU, use only kernels that repeat, so that a twin is exact."
    )

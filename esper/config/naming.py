"""Folders named after what was overridden, since that is how TensorBoard lists runs."""

import re
from collections.abc import Iterable

from omegaconf import OmegaConf

from esper.files import fresh_folder_name

MAX_LABEL = 80


def register_resolvers() -> None:
    # Cached, so that every job of a sweep gets the name that the sweep got.
    OmegaConf.register_new_resolver("esper.run_name", _run_name, replace=True, use_cache=True)
    OmegaConf.register_new_resolver("esper.job_name", _job_name, replace=True)


def _run_name(overrides: Iterable[str]) -> str:
    return fresh_folder_name(_label(",".join(overrides)))


def _job_name(number: int, swept: str) -> str:
    return f"{number}_{_label(swept)}".rstrip("_")


def _label(overrides: str) -> str:
    without_folders = re.sub(r"=[^=]*[/\\]", "=", overrides)
    return re.sub(r"[^A-Za-z0-9_.,=-]", "", without_folders)[:MAX_LABEL]

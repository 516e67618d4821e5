"""`budget=`, which training and growing have in common."""

from typing import Any

from esper.config.schema import setting


def budget_setting(default: str | None = "batches") -> Any:
    about = "What a grown host gets as much of as its ungrown twin. With batches, seeds are free."
    about += "" if default else " null is the run's own."
    return setting(default, about, choices=("compute", "batches"))

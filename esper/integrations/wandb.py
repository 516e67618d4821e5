"""This module logs a run to Weights & Biases, as `WANDB_PROJECT` and `WANDB_MODE` direct."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import wandb

from esper.runs.sweep_plan import holds_sweep


class WandbRun:
    """This class records a run in Weights & Biases."""

    def __init__(self, run_dir: Path, settings: dict[str, Any], earlier_id: str | None) -> None:
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "esper"),
            name=run_dir.name,
            group=run_dir.parent.name if holds_sweep(run_dir.parent) else None,
            dir=os.environ.get("WANDB_DIR", run_dir),
            id=earlier_id,
            resume="allow" if earlier_id else None,
            reinit="create_new",  # beside the other arm of `dual_ab`, or a run of the user's own
            settings=wandb.Settings(console="off"),  # it would tear the progress bar
        )
        self.id: str = self._run.id
        self._run.config.update(settings, allow_val_change=True)  # type: ignore[no-untyped-call]
        # wandb's own step cannot go back, and a resume may play a round again.
        self._run.define_metric("*", step_metric="round")

    def log(self, number: int, scalars: Mapping[str, float]) -> None:
        """Log the metrics of PPO iteration `number` to Weights & Biases."""
        self._run.log({"round": number, **scalars})

    def tag(self, name: str, text: str) -> None:
        """Store a named text value in the Weights & Biases run's summary."""
        self._run.summary[name] = text

    def end(self, finished: bool) -> None:
        """Mark the run as finished or failed."""
        self._run.finish(exit_code=0 if finished else 1)

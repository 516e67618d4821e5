"""This module defines the task of predicting one column of a table from the others."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torch import nn

from esper.tasks.custom import PairsTask

WIDTH = 32
INPUTS_FORMAT = 2  # 1 has no notation, units or codes, and splits words at combining marks


@dataclass(frozen=True, kw_only=True)
class TableTask(PairsTask):
    """This task predicts one column of a table from the others, by default with an MLP."""

    outputs: int  # the classes, or 1 for a regression
    encoding: dict[str, Any]  # of the columns and the label

    def builtin_host(self) -> nn.Module:
        """Build the default model for a table, an MLP sized by the `task.host` settings."""
        host, features = self.config.host, self.train.inputs.size(1)
        widths = host.channels or [host.width or WIDTH] * host.blocks
        blocks = [
            nn.Sequential(nn.Linear(a, b), *[nn.BatchNorm1d(b)] * host.norm, nn.ReLU())
            for a, b in pairwise([features, *widths])
        ]
        return nn.Sequential(*blocks, nn.Linear(widths[-1], self.outputs))

    def host_arguments(self) -> dict[str, int]:
        """Return the data's sizes, which a user's own model may take as constructor arguments."""
        return {"in_features": self.train.inputs.size(1), "num_classes": self.outputs}

    def files_for_use(self) -> dict[str, Any]:
        """Return the content of `inputs.json`, which says how to encode new rows."""
        return {"inputs.json": {"format": INPUTS_FORMAT, **self.encoding}}

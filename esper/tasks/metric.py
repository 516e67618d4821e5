"""Wraps a user's metric, which is always computed over a whole split at once."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from esper.errors import ConfigError, users_code

# A function of the predictions and the targets, or a torchmetrics metric.
MetricFunction = Callable[[Tensor, Tensor], Any]
Predicted = tuple[Tensor, Tensor]  # predictions, targets


@dataclass(frozen=True)
class Metric:
    """Scores a model's predictions with a user's metric, and records whether higher is better."""

    function: MetricFunction
    higher_is_better: bool

    @property
    def name(self) -> str:
        """Return the name under which the metric is reported."""
        return function_name(self.function).replace("<lambda>", "metric")

    def __call__(self, batches: Sequence[Predicted]) -> float:
        """Compute the metric on all the batches together, as F1 and AUROC require."""
        advice = "It gets the model's predictions and the targets, and must give one number."
        with users_code(f"The metric {self.name} fails", advice):
            metric: Any = self.function
            if not _accumulates(metric):
                return float(metric(*map(torch.cat, zip(*batches, strict=True))))
            metric.reset()
            for batch in batches:
                metric.update(*batch)
            return float(metric.compute())


def function_name(function: object) -> str:
    """Return the name of a function, of the one inside a partial, or of an object's class."""
    named = getattr(function, "func", function)
    return getattr(named, "__name__", type(named).__name__)


def users_metric(function: MetricFunction | None, higher_is_better: bool | None) -> Metric | None:
    """Check a user's metric function and wrap it as a `Metric`, or return None if none is given."""
    if function is None:
        if higher_is_better is not None:
            raise ConfigError("higher_is_better is the direction of a metric=, and none is given.")
        return None
    if isinstance(function, type) or not callable(function):
        raise ConfigError(
            "metric must be a function of the predictions and the targets, or a torchmetrics "
            f'metric such as Accuracy("multiclass", num_classes=10); got {function!r}.'
        )
    if higher_is_better is None:
        higher_is_better = getattr(function, "higher_is_better", None)
    if higher_is_better is None:
        raise ConfigError("Say which way the metric points, with higher_is_better=True or False.")
    if _accumulates(function):  # leave the user's object with its state and device
        function = deepcopy(function).cpu()  # type: ignore[attr-defined]
    return Metric(function, higher_is_better)


def for_metric(prediction: Tensor, targets: Tensor) -> Predicted:
    """Return predictions and targets that NumPy can read: on the CPU, in full precision."""
    if prediction.is_floating_point():
        prediction = prediction.to(torch.promote_types(prediction.dtype, torch.float32))
    if prediction.shape == (*targets.shape, 1):  # or a difference of the two would broadcast
        prediction = prediction.squeeze(-1)
    return prediction.detach().cpu(), targets.cpu()


def _accumulates(function: object) -> bool:
    return all(hasattr(function, method) for method in ("reset", "update", "compute"))

"""A score of the user's own, which is always taken over a whole split at once."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from esper.errors import ConfigError, users_code

MetricFunction = Callable[[Tensor, Tensor], Any]  # of predictions and targets; or torchmetrics'
Predicted = tuple[Tensor, Tensor]  # predictions, targets


@dataclass(frozen=True)
class Metric:
    function: MetricFunction
    higher_is_better: bool

    @property
    def name(self) -> str:
        named = getattr(self.function, "func", self.function)  # inside a partial
        return getattr(named, "__name__", type(named).__name__).replace("<lambda>", "metric")

    def __call__(self, batches: Sequence[Predicted]) -> float:
        """A mean over batches would be wrong for F1, AUROC and their like."""
        advice = "It gets the model's predictions and the targets, and must give one number."
        with users_code(f"The metric {self.name} fails", advice):
            metric: Any = self.function
            if not _accumulates(metric):
                return float(metric(*map(torch.cat, zip(*batches, strict=True))))
            metric.reset()
            for batch in batches:
                metric.update(*batch)
            return float(metric.compute())


def users_metric(function: MetricFunction | None, higher_is_better: bool | None) -> Metric | None:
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
    if _accumulates(function):  # its owner's keeps its state, and its device
        function = deepcopy(function).cpu()  # type: ignore[attr-defined]
    return Metric(function, higher_is_better)


def for_metric(prediction: Tensor, targets: Tensor) -> Predicted:
    """On the CPU and not in half precision, so that NumPy and scikit-learn can read them."""
    if prediction.is_floating_point():
        prediction = prediction.to(torch.promote_types(prediction.dtype, torch.float32))
    if prediction.shape == (*targets.shape, 1):  # or a difference of the two would broadcast
        prediction = prediction.squeeze(-1)
    return prediction.detach().cpu(), targets.cpu()


def _accumulates(function: object) -> bool:
    return all(hasattr(function, method) for method in ("reset", "update", "compute"))

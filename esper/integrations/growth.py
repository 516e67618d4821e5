"""This module defines the base of the module-adding callbacks for Lightning and Transformers."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from esper.api.attach import Controller, attach
from esper.api.growth_result import GrowthResult
from esper.config import GrowConfig
from esper.errors import ConfigError
from esper.integrations.reporting import about_decision, about_length, changed_scalars, summary
from esper.kasmina.calls import Inputs
from esper.kasmina.saving.grown import bare_host, drop_unused_seeds
from esper.kasmina.side_effects import restoring_random_state
from esper.leyline.measures import POINTS_PER_NAT
from esper.leyline.reports import Metrics
from esper.nissa.console import plain_console
from esper.tamiyo.resolver import PolicyChoice
from esper.tolaria.controller import GrowthController
from esper.tolaria.controller_state import lengthened

_FROM_THE_TRAINER = {"model", "example_input", "scaler"}


class TrainersGrowth:
    """This base class lets a policy add modules to a model inside another library's trainer."""

    _HOW_TO_GET_STEPS: str  # in the trainer's own settings

    def __init__(self, policy: PolicyChoice = GrowConfig.policy, **options: Any) -> None:
        known = inspect.signature(attach).parameters.keys() - _FROM_THE_TRAINER
        if unknown := sorted(options.keys() - known):
            raise ConfigError(
                f"GrowthCallback has no option {unknown[0]}; it takes {', '.join(sorted(known))}."
            )
        self._options: dict[str, Any] = {"policy": policy} | options
        self._controller: Controller | None = None
        self._host: nn.Module | None = None  # None unless attached
        self._has_trained = False  # in this step
        self._patches = ExitStack()  # of the trainer, while attached

    def result(self) -> GrowthResult:
        """Return a copy of the model with the modules added so far, and its training history.

        Returns:
            A result with a copy of the model, and the record of each step.
        """
        return self._started.result()

    @property
    def _started(self) -> Controller:
        if self._controller is None:
            raise ConfigError("Nothing has grown yet, since training has not begun.")
        return self._controller

    @property
    def _growth(self) -> GrowthController:
        return self._started._inner

    def _mean_of_ranks(self, value: float) -> float:
        ranks = self._started._ranks
        return ranks.mean(value)[0] if ranks else value

    def _attach(
        self,
        model: nn.Module,
        example: Inputs,
        validations: int | None,
        scaler: torch.amp.GradScaler | None,
        saved: Mapping[str, Any] | None,
    ) -> None:
        self._detach()  # from a run that was interrupted
        if not (length := self._options.get("episode_length") or validations):
            raise ConfigError(
                "The trainer's settings do not say how often it will validate. "
                "Give GrowthCallback that number as episode_length."
            )
        if saved:
            saved, length = lengthened(saved, length)
        options: dict[str, Any] = self._options | {"episode_length": length, "scaler": scaler}
        self._controller = attach(model, example, **options)
        self._host, self._has_trained = bare_host(model), False
        if saved:
            self._controller.load_state_dict(saved)
        self._say(about_length(self._growth, self._HOW_TO_GET_STEPS))

    def _after_batch(self, loss: Tensor) -> None:
        self._started.after_batch(loss)
        self._has_trained = True

    def _end_step(self, loss: float, rises: Sequence[float] = ()) -> None:
        """Show the policy a validation loss, and let it act.

        Args:
            loss: The whole model's.
            rises: The result of `contributions`, if the seeds have been ablated in this step.
        """

        def scores(_slots: Sequence[str]) -> list[Metrics]:
            return [Metrics(loss + rise, -POINTS_PER_NAT * (loss + rise)) for rise in (0, *rises)]

        with restoring_random_state(torch.device("cpu")):  # a user's policy may draw from it
            record = self._started._end_step(scores)
        self._has_trained = False
        if record and (scalars := changed_scalars(self._growth)):
            self._log(scalars)
        self._say(about_decision(self._growth))

    def _log(self, scalars: dict[str, float]) -> None:
        """Send numbers to the trainer's loggers."""
        raise NotImplementedError

    def _say(self, text: str | None) -> None:
        ranks = self._started._ranks
        if text and not self._options.get("quiet") and (ranks is None or ranks.is_first):
            plain_console().print(text)

    def _finish(self) -> None:
        """Detach at the end of training, and say what has grown."""
        host = self._host
        self._detach()
        if host is not None:
            self._say(summary(self._growth, host))

    def _detach(self) -> None:
        self._patches.close()
        if self._host is not None:
            self._started.detach(keep_seeds=True)
            drop_unused_seeds(self._host)
        self._host, self._has_trained = None, False

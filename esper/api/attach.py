"""This module has `esper.attach`, which grows a model inside the user's own training loop."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from esper.api.grow import check_new_optimizer, policy_and_settings
from esper.api.growth_result import GrowthResult, growth_result
from esper.config import GrowConfig
from esper.errors import ConfigError
from esper.kasmina.analysis.batching import batching_of
from esper.kasmina.analysis.record import analyse
from esper.kasmina.calls import Inputs, evaluating
from esper.kasmina.copies import copy_of
from esper.kasmina.model import check_host, load_seeds, save_seeds
from esper.kasmina.saving.averages import prepare_average
from esper.kasmina.saving.grown import bare_host
from esper.kasmina.saving.loading import accept_any_seeds, load_state_dict, seeds_entries
from esper.kasmina.seeds.registry import blueprints_for, configured
from esper.kasmina.seeds.seed import Seed
from esper.kasmina.side_effects import leaving_no_trace
from esper.kasmina.wrappers import check_wrappers
from esper.leyline.measures import POINTS_PER_NAT, Measure, loss_unit
from esper.leyline.reports import Metrics
from esper.leyline.slots import topology_of
from esper.leyline.traces import StepRecord, step_record
from esper.nissa.console import plain_console
from esper.nissa.growth import say_slots
from esper.patches import patch_averaged_model
from esper.seeding import RngSeeds
from esper.tamiyo.resolver import PolicyChoice
from esper.tasks.loaders import adamw, usual_rate
from esper.tasks.optimizers import NewOptimizer
from esper.tolaria.controller import GrowthController
from esper.tolaria.controller_state import load_controller, save_controller
from esper.tolaria.following import Follower
from esper.tolaria.ranks import Ranks, ranks_of

Validate = Callable[[], float | Tensor | tuple[float | Tensor, float | Tensor]]
TOO_LOW_FOR_ONE_PERCENT = 3.0  # a cross-entropy below this rules out an accuracy of 1%


class Controller:
    """Adds and trains new modules (seeds) in your model, while your own loop trains the rest."""

    def __init__(self, inner: GrowthController, example: Inputs, ranks: Ranks | None) -> None:
        self._inner, self._model, self._example = inner, inner.model, example
        self._follower, self._ranks = Follower(inner.seed_trainer), ranks
        self._as_validated: dict[str, Seed] | None = None  # until training goes on
        self._taken_off: dict[str, Tensor] = {}  # the seeds' state, after `detach`
        self._placement = _, self._examples_dtype = self._hosts_placement()
        accept_any_seeds(self._model.host)
        patch_averaged_model(prepare_average)

    def after_batch(self, loss: Tensor | float) -> None:
        """Record a batch's loss and compute cost; call this after each `loss.backward()`.

        Args:
            loss: The batch's, unscaled.
        """
        if not self._model.host.training:
            warnings.warn("New seeds learn nothing until you call model.train().", stacklevel=2)
        self._check_seeds()
        if not self._model.is_attached:
            return
        trainer, self._as_validated = self._inner.seed_trainer, None
        self._model.stop_showing()  # a compiled forward pass has not done so
        if self._placement != self._hosts_placement():  # the user has moved the model
            self._placement = self._hosts_placement()
            trainer.load_state_dict(trainer.state_dict())
        self._inner.budget.take(self._inner.costs.examples_at(*self._model.latest_traffic()))
        trainer.losses.append(torch.as_tensor(loss).detach().float().mean())
        if self._has_no_optimizer():
            self._follower.update()

    def after_validation(self, validate: Validate) -> StepRecord | None:
        """Score the model by calling `validate`, then let the policy add or adjust a module.

        Args:
            validate: Returns the mean validation loss, or that and the accuracy from 0 to 100.
                It is called once, and once more for each seed that is being judged.

        Returns:
            The step's record. None from the first call, which only begins a step, and once
            `episode_length` steps are over or the controller is detached.
        """
        measure = partial(self._measure, validate)
        return self._end_step(partial(self._model.with_ablations, measure))

    def result(self) -> GrowthResult:
        """Return a copy of the model with the modules added so far, and its training history.

        Returns:
            A result with a copy of the model. Right after a validation, the one that was validated.
        """
        model = copy_of(self._model.host)
        accept_any_seeds(model, False)
        if self._taken_off:
            load_state_dict(model, self._taken_off, strict=False)
        first = [state.signals.metrics for state in self._inner.states[:1]]
        measure = _measure_of(first[0].val_loss, first[0].val_quality) if first else Measure.LOSS
        return growth_result(self._inner, model, self._example, measure, self._examples_dtype)

    def state_dict(self) -> dict[str, Any]:
        """Return a checkpoint of the added modules, their optimizers and the policy's history.

        Returns:
            Tensors and plain values, which `torch.load` opens with `weights_only=True`.
        """
        self._check_seeds()
        validated = None if self._as_validated is None else save_seeds(self._as_validated)
        own = {"as_validated": validated, "peak_rates": self._follower.peak_rates}
        return deepcopy(save_controller(self._inner) | own)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the controller and the model's added modules from a saved `state_dict()`.

        Args:
            state_dict: From a controller that was attached with the same arguments.

        Raises:
            ConfigError: It had other slots, another policy or other limits. Nothing has changed.
        """
        if not self._model.is_attached:
            raise ConfigError("This controller has been detached. Attach a new one, and load that.")
        with torch.inference_mode(False):
            load_controller(self._inner, state_dict)
            validated = state_dict["as_validated"]
            self._as_validated = None if validated is None else load_seeds(validated)
            self._show_as_validated()
        if self._inner.states and not self._inner.decision and not self._inner.done:
            self._begin_step()  # the episode had ended, and has been lengthened
        self._follower.peak_rates = dict(state_dict["peak_rates"])
        self._placement = self._hosts_placement()

    def detach(self, keep_seeds: bool = False) -> None:
        """Stop growing the model, and remove its added modules unless `keep_seeds` is set.

        Args:
            keep_seeds: Leave the seeds in the model as they are, for your optimizer to train.
                A `DistributedDataParallel` must then be built anew, to take them in.
        """
        if not self._model.is_attached:
            return
        self._taken_off = {} if keep_seeds else seeds_entries(self._model.host.state_dict())
        self._model.stop_growing(keep_seeds)
        self._follower.stop()
        accept_any_seeds(self._model.host, keep_seeds)
        if self._ranks:
            self._ranks.average_gradients_of([])

    def _end_step(self, own_scores: Callable[[Sequence[str]], list[Metrics]]) -> StepRecord | None:
        """End a step and begin the next, given this rank's score and those of its ablations."""
        inner, ranks, record = self._inner, self._ranks, None
        if inner.done or not self._model.is_attached:
            inner.seed_trainer.forget_batches()
            return None
        self._check_seeds()
        check_wrappers(self._model.host)

        def scores(slots: Sequence[str]) -> list[Metrics]:
            own = own_scores(slots)
            return [Metrics(*ranks.mean(each.loss, each.quality)) for each in own] if ranks else own

        if not inner.states:
            inner.seed_trainer.forget_batches()
            (first,) = scores([])
            inner.start(first, _measure_of(first.loss, first.quality).units(loss_unit(first.loss)))
        elif not inner.seed_trainer.losses:
            raise ConfigError("The seeds have not trained in this step. Call after_batch(loss).")
        else:
            if ranks:
                self._pool_step(ranks)
            for _ in inner.step(scores):
                pass  # the user's loop has done the training
            record = step_record(inner.steps[-1], inner.states[-1])
        if not inner.done:
            self._begin_step()
        return record

    @torch.inference_mode(False)
    def _begin_step(self) -> None:
        self._as_validated = {slot: seed.view() for slot, seed in self._model.seeds.items()}
        next(self._inner.step(lambda _: []))  # decide and act, then pause for training
        if self._ranks and self._inner.decision:
            self._ranks.check_same_action(self._inner.decision.action)
        self._show_as_validated()

    def _show_as_validated(self) -> None:
        """Make the model use its added modules as last validated, until it next trains."""
        self._model.show_until_training(self._as_validated or {})
        self._follower.unseen.follow(self._model.seeds.values())
        if self._ranks:
            seeds = *self._model.seeds.values(), *self._model.held_seeds.values()
            self._ranks.average_gradients_of(seeds)

    def _pool_step(self, ranks: Ranks) -> None:
        trainer = self._inner.seed_trainer
        ranks.check_same_host()
        ranks.share_statistics(self._model.seeds.values())
        budget = self._inner.budget  # averaged over the ranks, so that all decide alike
        budget.granted, budget.spent = ranks.mean(budget.granted, budget.spent)
        (loss,) = ranks.mean(torch.stack(trainer.losses).mean().item())
        trainer.losses = [torch.tensor(loss)]

    def _has_no_optimizer(self) -> bool:
        """Tell whether no optimizer steps the model, so added modules must step on their own."""
        if self._follower.peak_rates:
            return False
        is_frozen = not any(each.requires_grad for each in self._model.host_parameters())
        return is_frozen or bool(self._inner.steps)

    def _hosts_placement(self) -> tuple[torch.device, torch.dtype]:
        weight = next(self._model.host.parameters())
        return weight.device, weight.dtype

    def _check_seeds(self) -> None:
        if not self._model.holds_its_seeds:
            raise ConfigError(
                "The model has been given other seeds than those that are growing. To go on from "
                "them, load the controller's state_dict from the same moment too."
            )

    def _measure(self, validate: Validate) -> Metrics:
        if not callable(validate):
            raise ConfigError(
                "after_validation takes the function that validates, and not its result, "
                "since it also has to measure the model without each seed."
            )
        with evaluating(self._model.host), torch.no_grad():
            found = validate()
        try:
            loss, *accuracy = map(float, found if isinstance(found, tuple | list) else [found])
            (quality,) = accuracy or [-POINTS_PER_NAT * loss]
        except (TypeError, ValueError, RuntimeError):
            raise ConfigError(
                f"validate must return the loss, or the loss and the accuracy; got {found!r}."
            ) from None
        if accuracy and 0 < quality <= 1 and loss < TOO_LOW_FOR_ONE_PERCENT:
            warnings.warn(
                "The accuracy looks like a fraction. Give it from 0 to 100.", stacklevel=6
            )
        return Metrics(loss, quality)


def _measure_of(loss: float, quality: float) -> Measure:
    """Infer from a score whether the user's validation returns an accuracy, or only a loss."""
    is_loss = math.isclose(quality, -POINTS_PER_NAT * loss, rel_tol=1e-4)
    return Measure.LOSS if is_loss else Measure.ACCURACY


def attach(
    model: nn.Module,
    example_input: Inputs,
    *,
    policy: PolicyChoice = GrowConfig.policy,
    slots: Sequence[str] | None = None,
    episode_length: int = GrowConfig.episode_length,
    seed_optimizer: NewOptimizer | None = None,
    scaler: torch.amp.GradScaler | None = None,
    process_group: ProcessGroup | None = None,
    max_params: int | None = None,
    max_flops: float | None = None,
    seed: int = GrowConfig.seed,
    trust: Sequence[str] = (),
    quiet: bool = False,
) -> Controller:
    """Hook a model so a policy can add modules in your training loop, and return the handle.

    Args:
        model: It changes in place, but its outputs stay as they are until a seed is blended in.
        example_input: A batch of its inputs, without the targets.
        policy: As for `grow`.
        slots: Names of submodules to grow on; by default an early, a mid and a late one.
        episode_length: Steps, and so decisions. A step ends at each `after_validation`.
        seed_optimizer: From a list of a seed's parameters, an optimizer; by default AdamW.
        scaler: Your `GradScaler`, if you scale the loss. Without it, its first step finds it.
        process_group: The ranks that train this model together; by default those of its
            `DistributedDataParallel`, or else all. The first one's `seed` counts.
        max_params: The most parameters that the whole model may have.
        max_flops: The most FLOPs that it may take for one example at inference.
        seed: Fixes the policy's draws and the seeds' weights.
        trust: The policy's `policy.network._target_`, if that is outside Esper.
        quiet: Print nothing.

    Returns:
        The controller, for your loop to call after each batch and each validation.
    """
    check_host(model)
    check_new_optimizer("seed_optimizer", seed_optimizer)
    config = GrowConfig(
        episode_length=episode_length,
        seed=seed,
        max_params=max_params,
        max_flops=max_flops,
        budget="batches",
    )
    host = bare_host(model)
    if ranks := ranks_of(model, host, process_group):
        config.seed, quiet = ranks.gather(config.seed)[0], quiet or not ranks.is_first
    with leaving_no_trace(host):
        analysis = analyse(host, batching_of(host, example_input).marked(example_input), slots)
    if ranks:  # they must decide alike, and each may have timed an operator differently
        flops, profiles = ranks.gather((analysis.flops, analysis.profiles))[0]
        analysis = replace(analysis, flops=flops, profiles=profiles)
    sites = analysis.sites
    factory, settings = policy_and_settings(policy, sites, config, trust)
    blueprints = configured(blueprints_for(sites), settings.rules.blueprint_kwargs)
    inner = GrowthController(
        host,
        sites,
        analysis.costs(blueprints),
        factory,
        settings,
        RngSeeds.for_growing(config.seed),
        seed_optimizer or adamw(usual_rate(topology_of(sites))),
        scaler,
    )
    say_slots(sites, plain_console(quiet))
    return Controller(inner, analysis.example, ranks)

"""Defines one step of growing a model: observe, decide, act, train and validate.

Policy training, `grow` and `attach` all use this step, and differ only in who runs the batches.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import nn

from esper.errors import ConfigError
from esper.kasmina.analysis.costs import Costs
from esper.kasmina.model import MorphogeneticModel
from esper.kasmina.subnetwork.parts import Climb
from esper.leyline.actions import FactoredAction, TamiyoDecision
from esper.leyline.measures import Units
from esper.leyline.reports import Metrics, SeedMetrics
from esper.leyline.signals import StepMetrics
from esper.leyline.slots import Sites
from esper.leyline.stages import InvalidStateMachineError
from esper.leyline.traces import HostState, Step
from esper.seeding import RngSeeds
from esper.tamiyo.masks import ActionMasks, action_masks
from esper.tamiyo.policy import PolicyFactory
from esper.tamiyo.tracker import SignalTracker
from esper.tasks.optimizers import NewOptimizer
from esper.tolaria.budget import Budget
from esper.tolaria.rollback import Rollback
from esper.tolaria.seed_trainer import Gradients, SeedTrainer
from esper.tolaria.settings import EpisodeSettings

# Takes some slots, and returns the model's score, then its score without each one's seed.
# If it leaves the latter out, the seeds keep the contributions that were last measured.
Validate = Callable[[Sequence[str]], list[Metrics]]


def lr_factor(step: int, episode_length: int) -> float:
    """Return the learning rate multiplier: 1 for half of a run, then falling linearly to 0."""
    return min(1.0, 2 * (episode_length - step - 0.5) / episode_length)


class GrowthController:
    """Runs the loop in which a policy adds modules to a model and their effect is measured."""

    def __init__(
        self,
        host: nn.Module,
        sites: Sites,
        costs: Costs,
        policy: PolicyFactory,
        settings: EpisodeSettings,
        rng_seeds: RngSeeds,
        seed_optimizer: NewOptimizer,
        scaler: torch.amp.GradScaler | None = None,
        climb: Climb | None = None,
    ) -> None:
        if (most := settings.rules.max_flops) and most < costs.reference.inference:
            raise ConfigError(
                f"max_flops counts the whole model, which already takes "
                f"{costs.reference.inference:,.0f} FLOPs for one example; got {most:,.0f}."
            )
        self.costs, cost = costs, costs.reference.training
        self.budget = Budget(settings.budget == "compute", allowance=cost, cost=cost)
        self.settings, self.new_policy, self.policy_rng_seed = settings, policy, rng_seeds.policy
        self.policy = policy(rng_seeds.policy)
        self.model = MorphogeneticModel(
            host, sites, costs.blueprints, settings.rules, rng_seeds, climb
        )
        self.seed_trainer = SeedTrainer(self.model, seed_optimizer, settings, scaler)
        self.tracker = SignalTracker()
        self.measured: dict[str, SeedMetrics] = {}  # by seed id
        self.states: list[HostState] = []  # before the first step, then after each
        self.steps: list[Step] = []
        self.planned_flops = 0.0  # set by the caller, or else estimated after the first step
        self.flops_before = 0.0  # the part of the budget that was spent before the first step
        self.epoch_examples = 0.0  # set by a caller that knows the training data's size
        self.decision: TamiyoDecision | None = None  # set while a step is under way

    @property
    def done(self) -> bool:
        """Tell whether the training run has taken all its decision steps."""
        return len(self.steps) == self.settings.length

    @property
    def is_in_last_step(self) -> bool:
        """Tell whether the current decision step is the training run's last."""
        return len(self.steps) == self.settings.length - 1

    @property
    def lr_factor(self) -> float:
        """Return the factor on the learning rate for the current step."""
        return lr_factor(len(self.steps), self.settings.length)

    @property
    def ablated_slots(self) -> list[str]:
        """Return the slots whose seeds are judged at the end of this step, by turning them off."""
        seeds = self.model.seeds
        return [slot for slot, seed in seeds.items() if seed.stage.is_live and seed.alpha > 0]

    def start(self, score: Metrics, units: Units) -> None:
        """Record the policy's first observation, from the untrained model's validation score."""
        self.budget.granted = self.budget.spent = self.flops_before
        self._record_state(score.loss, score, units)

    def step(
        self,
        validate: Validate,
        action: FactoredAction | None = None,
        rollback: Rollback | None = None,
    ) -> Iterator[None]:
        """Apply the policy's action, yield while the caller trains, then score the model.

        An `action` replaces the policy's. A step that was left paused is resumed by the next call.
        """
        if self.decision is None:
            # Observe.
            state = self.states[-1]
            masks = self.masks(state)
            # Decide.
            if action is None:
                decision = self.policy.decide(state.signals, state.reports, masks)
            else:
                decision = TamiyoDecision(action, "chosen from outside")
            # Act.
            self._act(decision, masks)

        # Train: the caller runs the batches that `budget` takes, with `seed_trainer`.
        self.seed_trainer.begin_step(self.lr_factor)
        yield

        # Validate.
        score, ablated = self._validate(validate)
        train_loss = self.states[-1].signals.metrics.train_loss
        gradients: dict[str, Gradients] = {}
        if self.seed_trainer.losses:  # a costly model may get no batch in a step
            train_loss, gradients = self.seed_trainer.end_step()
        rolled_back = rollback is not None and rollback.if_diverged(train_loss, score.loss)
        if rolled_back:
            score, ablated = self._validate(validate)
            train_loss = self.states[-1].signals.metrics.train_loss
        if rollback and not self.is_in_last_step:
            rollback.keep()

        self._measure_seeds(score, ablated, gradients)
        self.model.end_step(self.measured)
        stage_changes = self.model.lifecycle.take_stage_changes()
        assert self.decision
        self.steps.append(Step(self.decision, stage_changes, rolled_back))
        self._record_state(train_loss, score, self.states[0].signals.metrics.units)
        self.decision = None

    def masks(self, state: HostState) -> ActionMasks:
        """Return masks of which actions on added modules are legal and fit the size limits."""
        fits = self.model.within_limits(state.reports, self.costs)
        can_wake, adds_modules = state.signals.metrics.rung > 0, self.settings.rules.adds_modules
        return action_masks(
            state.reports, self.model.lifecycle.max_seeds, fits, can_wake, adds_modules
        )

    def _act(self, decision: TamiyoDecision, masks: ActionMasks) -> None:
        action = decision.action
        if not masks.affords(action.slot, action.blueprint):
            raise InvalidStateMachineError(
                f"{action.blueprint} would exceed max_params or max_flops."
            )
        self.model.act(action, self.measured)
        self.model.begin_step()
        self.budget.cost = self.model.training_flops(self.model.lifecycle.reports(), self.costs)
        self.decision = decision

    def _validate(self, validate: Validate) -> tuple[Metrics, dict[str, Metrics]]:
        """Return validation scores of the whole model, and with each added module turned off.

        A fossilized seed is not ablated, and keeps the contribution that was last measured.
        """
        slots = self.ablated_slots
        score, *ablated = validate(slots)
        return score, dict(zip(slots, ablated, strict=bool(ablated)))

    def _measure_seeds(
        self, score: Metrics, ablated: Mapping[str, Metrics], gradients: Mapping[str, Gradients]
    ) -> None:
        rise = score.quality - self.states[-1].signals.metrics.val_quality
        measured = {}
        for slot in self.model.seeds:
            seed_id = self.model.lifecycle.slots[slot].seed_id
            seed = self.measured.get(seed_id, SeedMetrics())
            seed = replace(seed, quality_since_germination=seed.quality_since_germination + rise)
            if norms := gradients.get(slot):
                seed = replace(
                    seed,
                    seed_gradient_norm=norms.norm,
                    seed_gradient_norm_ratio=norms.over_hosts,
                    seed_weight_norm=norms.weight_norm,
                )
            if without := ablated.get(slot):
                contribution = score.quality - without.quality
                seed = replace(
                    seed,
                    counterfactual_contribution=contribution,
                    loss_contribution=without.loss - score.loss,
                    contribution_change=contribution - (seed.counterfactual_contribution or 0.0),
                )
            measured[seed_id] = seed
        self.measured = measured

    def _record_state(self, train_loss: float, score: Metrics, units: Units) -> None:
        model, budget, costs = self.model, self.budget, self.costs
        reports = {
            slot: replace(
                report,
                cost=model.parts[slot].cost(report, costs).flops.training
                / costs.reference.training,
                prices=costs.prices[slot],
                barred=costs.barred(slot),
                surroundings=costs.profiles[slot].surroundings,
                candidates=costs.candidates[slot],
            )
            for slot, report in model.reports(self.measured).items()
        }
        if self.steps:
            per_step = (budget.granted - self.flops_before) / len(self.steps)
            self.planned_flops = self.flops_before + per_step * self.settings.length
        metrics = StepMetrics(
            step=len(self.steps),
            episode_length=self.settings.length,
            train_loss=train_loss,
            val_loss=score.loss,
            val_quality=score.quality,
            params=model.active_params(),
            host_params=model.reference_params,
            max_seeds=model.lifecycle.max_seeds,
            train_flops=budget.spent,
            twin_flops=budget.granted,
            planned_flops=self.planned_flops,
            host_flops=costs.reference.training,
            flops=model.training_flops(reports, costs),
            val_metric=score.metric,
            units=units,
            rung=model.lifecycle.rung,
            ladder=model.rungs,
            epoch_examples=self.epoch_examples,
        )
        self.states.append(HostState(self.tracker.update(metrics, reports), reports))

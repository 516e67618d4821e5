"""This module is the state machine by which a seed (added module) is trained, kept or removed.

It is plain data, so a model's seeds can follow it and a recipe can be checked without a model.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from esper.leyline.actions import AT_ONCE, AlphaCurve, BlendStyle, FactoredAction, LifecycleOp
from esper.leyline.reports import SeedMetrics, SeedStateReport, StageChange
from esper.leyline.rules import LifecycleRules, action_refusal, size_refusal
from esper.leyline.slots import Sites, ordered_slots
from esper.leyline.stages import EMBARGO_STEPS, TRANSITIONS, InvalidStateMachineError, SeedStage

STRICT_STEPS = 3
STRICT_GRADIENT_RATIO = 0.1


def gate_is_open(
    stage: SeedStage, steps_in_stage: int, alpha_settled: bool, metrics: SeedMetrics, strict: bool
) -> bool:
    """Tell whether an added module meets the conditions to leave `stage` for the next one.

    The gates are G1 into TRAINING, G2 into BLENDING, G3 into HOLDING and G5 into FOSSILIZED.
    """
    waited = steps_in_stage >= STRICT_STEPS
    match stage:
        case SeedStage.GERMINATED:
            return True
        case SeedStage.TRAINING if strict:
            return waited and (metrics.seed_gradient_norm_ratio or 0) >= STRICT_GRADIENT_RATIO
        case SeedStage.TRAINING:
            return steps_in_stage >= 1
        case SeedStage.BLENDING:
            return alpha_settled and (waited or not strict)
        case SeedStage.HOLDING:
            return not strict or (metrics.counterfactual_contribution or 0) > 0
        case _:
            return False


def first_curve(style: BlendStyle) -> AlphaCurve:
    """Return the curve, sigmoid or linear, along which a new module's output is faded in."""
    return AlphaCurve.SIGMOID if style is BlendStyle.SIGMOID_ADD else AlphaCurve.LINEAR


@dataclass
class AlphaRamp:
    """A ramp fades the weight on an added module's output from `start` to `target` over steps."""

    start: float = 0.0
    target: float = 0.0
    steps: int = 0
    curve: AlphaCurve = AlphaCurve.LINEAR
    elapsed: int = 0

    @property
    def settled(self) -> bool:
        """This tells whether the weight on the added module's output has reached its target."""
        return self.elapsed >= self.steps

    @property
    def alpha(self) -> float:
        """This is the weight on the added module's output at the current step of the fade."""
        if self.settled:
            return self.target
        return self.start + (self.target - self.start) * _ease(
            self.curve, self.elapsed / self.steps
        )


def _ease(curve: AlphaCurve, progress: float) -> float:
    if curve is AlphaCurve.COSINE:
        return (1 - math.cos(math.pi * progress)) / 2
    if curve is AlphaCurve.SIGMOID:  # a logistic curve, stretched to run from 0 to 1
        return (1 + math.tanh(6 * progress - 3) / math.tanh(3)) / 2
    return progress


Measured = Mapping[str, SeedMetrics]  # by seed id; strict gates depend on these measurements
UNMEASURED: Measured = {}


@dataclass
class Slot:
    """A slot tracks the stage and output weight of the module added after one layer of a model."""

    name: str
    width: int
    barred: tuple[str, ...] = ()  # the blueprints that may not grow here
    stage: SeedStage = SeedStage.DORMANT
    steps_in_stage: int = 0
    germinations: int = 0
    plan: FactoredAction = field(default_factory=FactoredAction)  # the latest GERMINATE
    style: BlendStyle = BlendStyle.SIGMOID_ADD
    ramp: AlphaRamp = field(default_factory=AlphaRamp)
    age: int = 0
    stage_changes: list[StageChange] = field(default_factory=list)

    @property
    def seed_id(self) -> str:
        """This is the unique ID of the module most recently added after this layer."""
        return f"{self.name}-{self.germinations}"

    @property
    def alpha(self) -> float:
        """This is the current weight of the added module's output in the model."""
        return self.ramp.alpha

    def germinate(self, plan: FactoredAction) -> None:
        """Record that a module was added after this layer, with the settings of action `plan`."""
        self.germinations += 1
        self.plan, self.style, self.ramp, self.age = plan, plan.style, AlphaRamp(), 0
        self._move_to(SeedStage.GERMINATED)
        while plan.tempo == AT_ONCE and self.stage < SeedStage.HOLDING:
            self.advance()

    def advance(self) -> None:
        """Move the added module to its next stage: training, blending, holding or permanent."""
        self._move_to(SeedStage(self.stage + 1))
        if self.stage is SeedStage.BLENDING:
            self._ramp_to(self.plan.alpha_target, self.plan.tempo, first_curve(self.plan.style))

    def fossilize_at_once(self) -> None:
        """Make the added module permanent at its target output weight, skipping all checks."""
        while self.stage < SeedStage.FOSSILIZED:
            self.advance()
        self._ramp_to(self.plan.alpha_target, 0, AlphaCurve.LINEAR)

    def set_alpha_target(self, action: FactoredAction) -> None:
        """Start fading the added module's output weight to a new target, and set its mix style."""
        self.style, moving = action.style, action.alpha_target != self.alpha
        self._ramp_to(action.alpha_target, action.alpha_speed if moving else 0, action.alpha_curve)
        if moving and self.stage is SeedStage.HOLDING:
            self._move_to(SeedStage.BLENDING)

    def prune(self, steps: int = 0, curve: AlphaCurve = AlphaCurve.LINEAR) -> None:
        """Start removing the added module, by fading its weight to 0 over `steps` steps."""
        if self.stage is not SeedStage.PRUNED:  # a fade already under way may be cut short
            self._move_to(SeedStage.PRUNED)
        self._ramp_to(0.0, steps if self.alpha > 0 else 0, curve)
        self._free_if_faded()

    def begin_step(self) -> None:
        """Advance the fade of the added module's output weight by one step, before training."""
        self.ramp.elapsed += 1
        self._free_if_faded()

    def end_step(self) -> None:
        """Count a finished training step, and end the cooldown after a module's removal if due."""
        self.steps_in_stage += 1
        self.age += 1
        if self.stage is SeedStage.EMBARGOED and self.steps_in_stage >= EMBARGO_STEPS:
            self._move_to(SeedStage.RESETTING)
            self._move_to(SeedStage.DORMANT)

    def report(self, measured: Measured, strict_gates: bool) -> SeedStateReport:
        """Return a snapshot, for the policy, of this layer and any module added after it."""
        stage, steps = self.stage, self.steps_in_stage
        empty = SeedStateReport(
            self.name, stage, self.width, steps_in_stage=steps, barred=self.barred
        )
        if not stage.has_seed:
            return empty
        metrics = measured.get(self.seed_id, empty.metrics)
        return replace(
            empty,
            seed_id=self.seed_id,
            blueprint=self.plan.blueprint,
            style=self.style,
            alpha=self.alpha,
            alpha_target=self.plan.alpha_target if stage < SeedStage.BLENDING else self.ramp.target,
            age=self.age,
            gate_open=gate_is_open(stage, steps, self.ramp.settled, metrics, strict_gates),
            metrics=metrics,
        )

    def _ramp_to(self, target: float, steps: int, curve: AlphaCurve) -> None:
        self.ramp = AlphaRamp(self.alpha, target, steps, curve)

    def _free_if_faded(self) -> None:
        if self.stage is SeedStage.PRUNED and self.ramp.settled:
            self._move_to(SeedStage.EMBARGOED)

    def _move_to(self, stage: SeedStage) -> None:
        if stage not in TRANSITIONS[self.stage]:
            raise InvalidStateMachineError(
                f"Slot {self.name} cannot go from {self.stage.name} to {stage.name}."
            )
        self.stage_changes.append(
            StageChange(self.name, self.seed_id, self.plan.blueprint, self.stage, stage)
        )
        self.stage, self.steps_in_stage = stage, 0


@dataclass
class Lifecycle:
    """This state machine tracks the stage of each module added to a model, as a policy acts."""

    slots: dict[str, Slot]
    rules: LifecycleRules
    rung: int = 0  # of the model's ladder of subnetworks, on which 0 is the whole model

    @classmethod
    def dormant(cls, sites: Sites, rules: LifecycleRules, rung: int = 0) -> Self:
        """Return the state machine for a model to which no module has been added yet."""
        slots = (Slot(name, sites[name].width, sites[name].barred) for name in ordered_slots(sites))
        return cls({slot.name: slot for slot in slots}, rules, rung)

    @property
    def max_seeds(self) -> int:
        """This is the most added modules that the model may hold at the same time."""
        return self.rules.max_seeds or len(self.slots)

    def reports(self, measured: Measured = UNMEASURED) -> dict[str, SeedStateReport]:
        """Return, by name, a snapshot of each layer that can take a module, and of that module."""
        strict = self.rules.strict_gates
        return {name: slot.report(measured, strict) for name, slot in self.slots.items()}

    def refusal(self, action: FactoredAction, measured: Measured = UNMEASURED) -> str | None:
        """Return the reason that an action is illegal now, or None if it is legal."""
        by_size = size_refusal(action, self.rung > 0, self.rules.adds_modules)
        return by_size or action_refusal(action, self.reports(measured), self.max_seeds)

    def act(self, action: FactoredAction, measured: Measured = UNMEASURED) -> None:
        """Apply an action, or raise `InvalidStateMachineError` if it is illegal."""
        if reason := self.refusal(action, measured):
            raise InvalidStateMachineError(f"Cannot {action.op}: {reason}.")
        match action.op:
            case LifecycleOp.GERMINATE if action.wakes:
                self.rung -= 1
            case LifecycleOp.GERMINATE:
                self.slots[action.slot].germinate(action)
            case LifecycleOp.ADVANCE | LifecycleOp.FOSSILIZE:
                self.slots[action.slot].advance()
            case LifecycleOp.SET_ALPHA_TARGET:
                self.slots[action.slot].set_alpha_target(action)
            case LifecycleOp.PRUNE:
                self.slots[action.slot].prune(action.alpha_speed, action.alpha_curve)
        self._pass_open_gates(measured)

    def begin_step(self) -> None:
        """Advance the fade of each added module's output weight by one step, before training."""
        for slot in self.slots.values():
            slot.begin_step()

    def end_step(self, measured: Measured = UNMEASURED) -> None:
        """Count a finished step and, with `auto_advance`, move ready modules to later stages."""
        for slot in self.slots.values():
            slot.end_step()
        self._pass_open_gates(measured)

    def take_stage_changes(self) -> tuple[StageChange, ...]:
        """Return the added modules' stage changes since the last call, and clear that log."""
        changes = tuple(change for slot in self.slots.values() for change in slot.stage_changes)
        for slot in self.slots.values():
            slot.stage_changes.clear()
        return changes

    def _pass_open_gates(self, measured: Measured) -> None:
        strict = self.rules.strict_gates
        for slot in self.slots.values() if self.rules.auto_advance else ():
            while slot.stage < SeedStage.HOLDING and slot.report(measured, strict).gate_open:
                slot.advance()

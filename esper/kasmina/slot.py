"""A place in a host where one seed at a time lives out its life."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from torch import Tensor, nn

from esper.errors import ConfigError
from esper.kasmina.blending import AlphaRamp, SampleGate, blend, first_curve, straight_through
from esper.kasmina.gates import gate_is_open
from esper.leyline.actions import AlphaCurve, BlendStyle, FactoredAction
from esper.leyline.reports import SeedMetrics, SeedStateReport, StageChange
from esper.leyline.stages import EMBARGO_STEPS, TRANSITIONS, InvalidStateMachineError, SeedStage


def count_params(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


@dataclass
class _Life:
    """What a slot knows of its current seed."""

    seed_id: str = ""
    plan: FactoredAction = field(default_factory=FactoredAction)  # its GERMINATE
    style: BlendStyle = BlendStyle.SIGMOID_ADD
    ramp: AlphaRamp = field(default_factory=AlphaRamp)
    age: int = 0


class SeedSlot(nn.Module):
    def __init__(self, name: str, width: int, host_params: int, strict_gates: bool = False) -> None:
        super().__init__()
        self.name, self.width, self.strict_gates = name, width, strict_gates
        self.stage = SeedStage.DORMANT
        self.steps_in_stage = 0
        self.seed: nn.Module | None = None
        self.sample_gate: nn.Module | None = None
        self.metrics = SeedMetrics(host_params)
        self.stage_changes: list[StageChange] = []
        self._life = _Life()
        self._germinations = 0
        self._forced_alpha: float | None = None

    @property
    def alpha(self) -> float:
        return self._life.ramp.alpha

    @property
    def gate_open(self) -> bool:
        settled = self._life.ramp.settled
        return gate_is_open(
            self.stage, self.steps_in_stage, settled, self.metrics, self.strict_gates
        )

    def forward(self, h: Tensor) -> Tensor:
        if self.seed is None:
            return h
        alpha = self.alpha if self._forced_alpha is None else self._forced_alpha
        style = self._life.style
        if alpha > 0:
            return blend(style, h, self._seeds_output(h), alpha, self.sample_gate)
        if self.training and self.stage is SeedStage.TRAINING:
            unseen = h.detach()
            blended = blend(style, unseen, self._seeds_output(unseen), 1, self.sample_gate)
            return straight_through(h, blended)
        return h

    @contextmanager
    def force_alpha(self, alpha: float) -> Iterator[None]:
        """Blend at `alpha` for a while, without changing the seed's state."""
        previous, self._forced_alpha = self._forced_alpha, alpha
        try:
            yield
        finally:
            self._forced_alpha = previous

    def germinate(self, seed: nn.Module, plan: FactoredAction) -> None:
        self._check_move(SeedStage.GERMINATED)
        self._germinations += 1
        self._life = _Life(f"{self.name}-{self._germinations}", plan)
        self.seed = seed
        self._set_style(plan.style)
        self._move_to(SeedStage.GERMINATED)

    def advance(self) -> None:
        """Pass the gate to the next stage; out of HOLDING, that fossilizes the seed."""
        if not self.gate_open:
            raise InvalidStateMachineError(f"No open gate leads out of {self.stage.name}.")
        self._move_to(SeedStage(self.stage + 1))
        if self.stage is SeedStage.BLENDING:
            plan = self._life.plan
            self._ramp_to(plan.alpha_target, plan.tempo, first_curve(plan.style))

    def fossilize_at_once(self) -> None:
        """Skip every gate and ramp, as if the seed had been part of the host from the start."""
        while self.stage < SeedStage.FOSSILIZED:
            self._move_to(SeedStage(self.stage + 1))
        self._ramp_to(self._life.plan.alpha_target, 0, AlphaCurve.LINEAR)

    def set_alpha_target(self, action: FactoredAction) -> None:
        self._set_style(action.style)
        moving = action.alpha_target != self.alpha
        self._ramp_to(action.alpha_target, action.alpha_speed if moving else 0, action.alpha_curve)
        if moving and self.stage is SeedStage.HOLDING:
            self._move_to(SeedStage.BLENDING)

    def prune(self, steps: int = 0, curve: AlphaCurve = AlphaCurve.LINEAR) -> None:
        if self.stage is not SeedStage.PRUNED:  # a fade already under way may be cut short
            self._move_to(SeedStage.PRUNED)
        self._ramp_to(0.0, steps if self.alpha > 0 else 0, curve)
        self._free_if_faded()

    def begin_step(self) -> None:
        """Move alpha, so that a step trains and validates at the same weight."""
        self._life.ramp.elapsed += 1
        self._free_if_faded()

    def end_step(self) -> None:
        self.steps_in_stage += 1
        if self.seed is not None:
            self._life.age += 1
        if self.stage is SeedStage.EMBARGOED and self.steps_in_stage >= EMBARGO_STEPS:
            self._move_to(SeedStage.RESETTING)
            self._move_to(SeedStage.DORMANT)

    def record(self, **measurements: float) -> None:
        self.metrics = replace(self.metrics, **measurements)  # type: ignore[arg-type]

    def report(self) -> SeedStateReport:
        empty = SeedStateReport(
            self.name,
            self.stage,
            self.width,
            steps_in_stage=self.steps_in_stage,
            metrics=self.metrics,
        )
        if self.seed is None:
            return empty
        life = self._life
        before_blend = self.stage < SeedStage.BLENDING
        return replace(
            empty,
            seed_id=life.seed_id,
            blueprint=life.plan.blueprint,
            style=life.style,
            alpha=self.alpha,
            alpha_target=life.plan.alpha_target if before_blend else life.ramp.target,
            age=life.age,
            gate_open=self.gate_open,
        )

    def _seeds_output(self, h: Tensor) -> Tensor:
        assert self.seed is not None
        output: Tensor = self.seed(h)
        if output.shape != h.shape:
            raise ConfigError(
                f"The blueprint {self._life.plan.blueprint} must keep the shape of its input, "
                f"and turns {tuple(h.shape)} into {tuple(output.shape)}."
            )
        return output

    def _set_style(self, style: BlendStyle) -> None:
        self._life.style = style
        if style is not BlendStyle.GATED_GATE:
            self.sample_gate = None
        elif self.sample_gate is None:
            self.sample_gate = SampleGate(self.width)
        self.record(seed_param_count=count_params(self))

    def _ramp_to(self, target: float, steps: int, curve: AlphaCurve) -> None:
        self._life.ramp = AlphaRamp(self.alpha, target, steps, curve)

    def _free_if_faded(self) -> None:
        if self.stage is SeedStage.PRUNED and self._life.ramp.settled:
            self.seed = self.sample_gate = None
            self.metrics = SeedMetrics(self.metrics.host_param_count)
            self._move_to(SeedStage.EMBARGOED)

    def _check_move(self, stage: SeedStage) -> None:
        if stage not in TRANSITIONS[self.stage]:
            raise InvalidStateMachineError(
                f"Slot {self.name} cannot go from {self.stage.name} to {stage.name}."
            )

    def _move_to(self, stage: SeedStage) -> None:
        self._check_move(stage)
        life = self._life
        self.stage_changes.append(
            StageChange(self.name, life.seed_id, life.plan.blueprint, self.stage, stage)
        )
        self.stage, self.steps_in_stage = stage, 0

"""This module has the rule-based policy: add a module on a plateau, and keep it if it helps."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest

from esper.config import HeuristicConfig, PolicyConfig
from esper.errors import ConfigError
from esper.leyline.actions import FactoredAction, LifecycleOp, TamiyoDecision
from esper.leyline.reports import Reports, SeedStateReport
from esper.leyline.signals import TrainingSignals
from esper.leyline.slots import topologies_of
from esper.leyline.stages import SeedStage
from esper.tamiyo.features import in_nats
from esper.tamiyo.masks import ActionMasks
from esper.tamiyo.policy import HostSpec, PolicyFactory
from esper.tamiyo.sizing import with_sizing
from esper.tamiyo.tracker import SignalTracker

# When several seeds need an action, pruning comes first. Ties follow `signals.live_slots`.
URGENCY = (LifecycleOp.PRUNE, LifecycleOp.ADVANCE, LifecycleOp.FOSSILIZE)
PRUNE_SPEED = 3
CONV_ROTATION = ["conv_light", "conv_heavy", "attention", "norm", "depthwise"]
ROTATIONS = {  # by topology, unless the settings give one
    "cnn": CONV_ROTATION,
    "cnn1d": CONV_ROTATION,
    "cnn3d": CONV_ROTATION,
    "mlp": ["mlp_small", "mlp", "bottleneck", "norm"],
    "transformer": ["mlp", "attention", "mlp_small", "lora_large", "norm"],
}


def build(host: HostSpec, settings: PolicyConfig) -> PolicyFactory:
    """Return a factory of rule-based policies, which choose a size and then add modules."""
    rotation = settings.heuristic.blueprints or _default_rotation(host)
    if unknown := [name for name in rotation if name not in host.blueprints]:
        raise ConfigError(
            f"policy.heuristic.blueprints must be among {', '.join(host.blueprints)}; "
            f"got {unknown[0]!r}."
        )
    own = replace(settings.heuristic, blueprints=rotation)
    return with_sizing(partial(HeuristicTamiyo, own), own)


def _default_rotation(host: HostSpec) -> list[str]:
    """Return the kinds of module that the rule-based policy tries in turn on this model."""
    sites = host.sites
    turns = zip_longest(*(ROTATIONS[each] for each in host.topologies or topologies_of(sites)))
    rotation = list(dict.fromkeys(name for turn in turns for name in turn if name))
    # conv_small is the only convolution allowed in a slot that has padding but no padding mask.
    is_padded = any(s.topology == "cnn1d" and "conv_light" in s.barred for s in sites.values())
    rotation = ["conv_small", *rotation] if is_padded else rotation
    return [name for name in rotation if name in host.blueprints] or list(host.blueprints)


@dataclass(frozen=True)
class _Trend:
    """This predicts how a model's validation score would have risen without an added module."""

    quality: float
    slope: float  # points a step

    def extrapolate(self, steps: int, decay: float) -> float:
        """Return the score predicted `steps` ahead, with the slope shrinking by `decay` a step."""
        return self.quality + self.slope * sum(decay**step for step in range(1, steps + 1))


class HeuristicTamiyo:
    """This rule-based policy adds a module on a plateau, and keeps it if ablation shows a gain."""

    def __init__(self, config: HeuristicConfig, rng_seed: int = 0) -> None:
        self._rotation = list(config.blueprints or CONV_ROTATION)
        self._config = config
        self._tracker = SignalTracker(
            config.plateau_threshold, config.stable_threshold, config.stable_steps
        )
        self._penalties = dict.fromkeys(self._rotation, 0.0)
        self._trends: dict[str, _Trend] = {}  # by slot, from just before its seed germinated
        self._live: dict[str, str] = {}  # blueprints by slot, as of the last step
        self._embargo_until = 0

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        """Return this step's action: advance, keep or remove an added module, add one, or wait."""
        signals, reports = in_nats(signals, reports)
        signals = self._tracker.update(signals.metrics, reports)  # by this policy's own thresholds
        self._note_prunes(signals.metrics.step, reports)
        self._note_trends(signals, reports)

        verdicts = (v for slot in signals.live_slots for v in self._judge(reports[slot], signals))
        possible = [verdict for verdict in verdicts if masks.allows(verdict.action)]
        if not possible:
            return self._consider_growing(signals, reports, masks)
        return min(possible, key=lambda verdict: URGENCY.index(verdict.action.op))

    def _note_prunes(self, step: int, reports: Reports) -> None:
        """Record newly removed modules, to delay the next addition and avoid the same kind.

        Prunes are read from the reports, so that those of a rollback count too.
        """
        for slot, blueprint in self._live.items():
            if reports[slot].stage >= SeedStage.PRUNED:
                self._embargo_until = step + self._config.embargo_steps
                self._penalties[blueprint] = self._penalties.get(blueprint, 0.0) + 1
        for blueprint in self._penalties:
            self._penalties[blueprint] *= self._config.penalty_decay
        self._live = {s: r.blueprint or "" for s, r in reports.items() if r.stage.is_live}

    def _note_trends(self, signals: TrainingSignals, reports: Reports) -> None:
        recent = signals.quality_history[-3:]
        trend = _Trend(recent[-1], max(0.0, (recent[-1] - recent[0]) / max(len(recent) - 1, 1)))
        for slot, report in reports.items():
            if report.stage is SeedStage.DORMANT or slot not in self._trends:
                self._trends[slot] = trend

    def _judge(self, seed: SeedStateReport, signals: TrainingSignals) -> Iterator[TamiyoDecision]:
        """Yield the next action for one added module: advance its stage, keep it or remove it."""
        config, contribution = self._config, seed.metrics.counterfactual_contribution
        prune = FactoredAction(LifecycleOp.PRUNE, seed.slot, alpha_speed=PRUNE_SPEED)
        if seed.stage is not SeedStage.HOLDING:
            yield TamiyoDecision(FactoredAction(LifecycleOp.ADVANCE, seed.slot), "its gate is open")
            return
        if contribution is None:
            return
        expected = self._trends[seed.slot].extrapolate(seed.age, config.trend_decay)
        if contribution > 0 and signals.metrics.val_quality <= expected - config.ransomware_margin:
            reason = f"ransomware: the host relies on it, but is below the expected {expected:.1f}"
            yield TamiyoDecision(prune, reason)
        elif contribution >= config.min_contribution:
            fossilize = FactoredAction(LifecycleOp.FOSSILIZE, seed.slot)
            yield TamiyoDecision(fossilize, f"contributes {contribution:.1f} points")
        else:
            yield TamiyoDecision(prune, f"contributes only {contribution:.1f} points")

    def _consider_growing(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        config, metrics = self._config, signals.metrics
        free = [
            slot
            for slot in masks.slots_for[LifecycleOp.GERMINATE]
            if any(masks.affords(slot, blueprint) for blueprint in self._rotation)
        ]
        reasons_to_wait = {
            "no slot is free": not free,
            "too late to grow": metrics.step > config.last_germination * metrics.episode_length,
            "embargo after a prune": metrics.step < self._embargo_until,
            "the host is not stable yet": not signals.is_stable,
            "the host is still improving": signals.plateau_steps < config.plateau_steps,
        }
        for reason, holds in reasons_to_wait.items():
            if holds:
                return TamiyoDecision(FactoredAction(), reason)
        widest = max(reversed(free), key=lambda slot: reports[slot].width)  # of equals, the latest
        blueprint = self._next_blueprint(partial(masks.affords, widest))
        action = FactoredAction(LifecycleOp.GERMINATE, widest, blueprint, tempo=config.tempo)
        return TamiyoDecision(action, f"stable, and on a plateau for {signals.plateau_steps} steps")

    def _next_blueprint(self, affords: Callable[[str], bool]) -> str:
        """Return the next allowed kind of module to try, avoiding kinds that recently failed."""
        limit = self._config.penalty_limit
        turns = [n for n, blueprint in enumerate(self._rotation) if affords(blueprint)]
        turn = next((n for n in turns if self._penalties[self._rotation[n]] < limit), turns[0])
        self._rotation = self._rotation[turn + 1 :] + self._rotation[: turn + 1]
        return self._rotation[-1]

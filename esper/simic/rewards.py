"""This module computes the reward of each step of an episode.

Every family of rewards pays for changes, never for a level or an event. The part called `rent` is
the parameter penalty.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from esper.config import RewardConfig
from esper.config.registry import REWARDS, Maker
from esper.errors import ConfigError, users_code
from esper.leyline.reports import Metrics, rent
from esper.leyline.signals import StepMetrics
from esper.leyline.stages import SeedStage
from esper.leyline.traces import EpisodeTrace, HostState, PairedEpisode

Parts = dict[str, list[float]]  # by name, then by step


def register_reward(name: str) -> Callable[[Maker], Maker]:
    """Return a decorator that registers a score function, whose change is each step's reward.

    Args:
        name: What `rewards=` calls it.

    Returns:
        A decorator, for a function that scores a host's measurements beside its twin's. It
        takes `rewards.kwargs` by name.
    """
    return REWARDS.register(name, FAMILIES)


def check_reward(config: RewardConfig) -> None:
    """Refuse a user's reward that is not registered or does not take its settings."""
    if config.family not in FAMILIES:
        REWARDS.configured(config.family, config.kwargs, FAMILIES)


def reward_parts(episode: PairedEpisode, config: RewardConfig) -> Parts:
    """Return the reward of each step, split into its named parts."""
    parts = FAMILIES.get(config.family, _users)(episode, config)
    parts["rollback"] = [-config.rollback_charge * step.rolled_back for step in episode.trace.steps]
    if config.mode == "sparse":
        due = episode.trace.is_over
        return {name: [0.0] * (len(part) - 1) + [due * sum(part)] for name, part in parts.items()}
    return parts


def episode_rewards(episode: PairedEpisode, config: RewardConfig) -> list[float]:
    """Return the total reward of each step."""
    return summed(reward_parts(episode, config))


def summed(parts: Parts) -> list[float]:
    """Add up the parts of each step's reward."""
    return [sum(step) for step in zip(*parts.values(), strict=True)]


def leads(episode: PairedEpisode, lead: Callable[[Metrics, Metrics], float]) -> list[float]:
    """Return, for each step, how far a model is ahead of the same one without added modules."""
    return [lead(_score(own), _score(twin)) for own, twin in _paired_measurements(episode)]


def quality_lead(own: Metrics, twin: Metrics) -> float:
    """Return how much higher a model's quality, such as accuracy, is than its baseline's."""
    return own.quality - twin.quality


def loss_lead(own: Metrics, twin: Metrics) -> float:
    """Return how much lower a model's loss is than that of its no-growth baseline (twin)."""
    return twin.loss - own.loss


def _gain(episode: PairedEpisode, config: RewardConfig) -> Parts:
    if config.measure == "loss":
        ahead = [_loss_scale(episode, config) * lead for lead in leads(episode, loss_lead)]
    else:
        ahead = leads(episode, quality_lead)
    upkeep = [-config.upkeep * len(state.signals.live_slots) for state in episode.trace.states[1:]]
    return {"lead": _changes(ahead), "rent": _rent(episode), "upkeep": upkeep}


def _contribution(episode: PairedEpisode, config: RewardConfig) -> Parts:
    states = episode.trace.states
    capped, lead_before_fossils, lead_of_size = [], 0.0, 0.0
    for state, lead in zip(states, leads(episode, quality_lead), strict=True):
        if not any(report.stage is SeedStage.FOSSILIZED for report in state.reports.values()):
            lead_before_fossils = lead
            if episode.trace.start and not state.signals.live_slots:
                lead_of_size = lead  # a size cannot be ablated, so credit it with the whole lead
        # A fossilized seed is no longer ablated, so credit it with the change in the lead since.
        credit = lead_of_size + _total_contribution(state) + lead - lead_before_fossils
        capped.append(min(credit, lead))  # a useless seed can have a contribution, but no lead
    # This shaping term is taken back at the end, so it adds nothing to the episode's total.
    potential = [config.stage_potential * _stages_passed(state) for state in states]
    if episode.trace.is_over:
        potential[-1] = 0.0
    return {"contribution": _changes(capped), "rent": _rent(episode), "stages": _changes(potential)}


def _loss(episode: PairedEpisode, config: RewardConfig) -> Parts:
    scale = _loss_scale(episode, config)
    falls = _changes([-scale * own.val_loss for own, _ in _paired_measurements(episode)])
    # A rise is never clipped: one large rise and many small falls would then turn a profit.
    most = config.max_fall or math.inf
    return {"loss": [min(fall, most) for fall in falls], "rent": _rent(episode)}


def _users(episode: PairedEpisode, config: RewardConfig) -> Parts:
    score = REWARDS.configured(config.family, config.kwargs)
    with users_code(f"The reward {config.family} fails"):
        scores = [float(score(*pair)) for pair in _paired_measurements(episode)]
    if not all(map(math.isfinite, scores)):
        raise ConfigError(f"The reward {config.family} gave a score that is not finite.")
    return {"score": _changes(scores)}


FAMILIES = {"gain": _gain, "contribution": _contribution, "loss": _loss}


def _loss_scale(episode: PairedEpisode, config: RewardConfig) -> float:
    return config.loss_scale or episode.trace.measure.loss_scale


def _measurements(trace: EpisodeTrace) -> list[StepMetrics]:
    """Return a run's metrics at each step, with the last measured on all the validation data."""
    *earlier, last = (state.signals.metrics for state in trace.states)
    if not trace.is_over:
        return [*earlier, last]
    whole = trace.validation
    return [*earlier, replace(last, val_loss=whole.loss, val_quality=whole.quality)]


def _paired_measurements(episode: PairedEpisode) -> list[tuple[StepMetrics, StepMetrics]]:
    """Return the host's and the twin's metrics at each step.

    Before the policy chooses a size, the host is its twin. So an untrained subnetwork's chance lead
    is no part of the rewards, and they add up to the final one.
    """
    own, twin = _measurements(episode.trace), _measurements(episode.twin)
    if episode.trace.start:
        own[0] = twin[0]
    return list(zip(own, twin, strict=False))


def _score(metrics: StepMetrics) -> Metrics:
    return Metrics(metrics.val_loss, metrics.val_quality)


def _rent(episode: PairedEpisode) -> list[float]:
    measured = (state.signals.metrics for state in episode.trace.states)
    return _changes(
        [-rent(each.params, each.host_params, episode.rent_weight) for each in measured]
    )


def _total_contribution(state: HostState) -> float:
    kept = (report for report in state.reports.values() if report.stage <= SeedStage.FOSSILIZED)
    return sum(report.metrics.counterfactual_contribution or 0.0 for report in kept)


def _stages_passed(state: HostState) -> int:
    stages = (report.stage for report in state.reports.values())
    return sum(stage for stage in stages if stage <= SeedStage.FOSSILIZED)


def _changes(levels: list[float]) -> list[float]:
    return [after - before for before, after in pairwise(levels)]

"""This module turns one PPO iteration's episodes into tensors, and computes their advantages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from esper.leyline.actions import TamiyoDecision
from esper.leyline.traces import HostState, PairedEpisode
from esper.simic.rewards import leads, loss_lead, quality_lead
from esper.tamiyo.heads import Choice, PolicyNetwork
from esper.tamiyo.learned import View
from esper.tamiyo.masks import masks_of
from esper.tamiyo.offers import offer_of
from esper.tamiyo.space import ActionSpace


@dataclass(frozen=True)
class Trajectory:
    """A trajectory is one episode's observations, actions and rewards, as tensors for PPO."""

    observations: Tensor  # (T + 1, features), or (T + 1, slots, blueprints, features)
    twin_leads: Tensor  # (T + 1, 2), leads in quality and loss, which only the value head sees
    legal: Tensor  # (T, ops, slots)
    actions: Tensor  # (T, heads)
    log_probs: Tensor  # (T,)
    rewards: Tensor  # (T,)
    space: ActionSpace
    affordable: Tensor  # (slots, blueprints)
    group: int = 0
    truncated: bool = False  # cut short, so that its last state still has a value
    start: int | None = 0  # the rung at which it starts, or None if its steps choose that rung

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Rebuild a trajectory from what `dataclasses.asdict` made of it."""
        return replace(cls(**values), space=ActionSpace(**values["space"]))


def to_trajectory(episode: PairedEpisode, rewards: Sequence[float], view: View) -> Trajectory:
    """Return an episode's observations, actions, masks and rewards as tensors for PPO."""
    trace = episode.trace
    both_leads = zip(leads(episode, quality_lead), leads(episode, loss_lead), strict=True)
    twin_leads = [[math.asinh(quality), math.asinh(10 * loss)] for quality, loss in both_leads]
    decisions = [step.decision for step in trace.steps]
    own = _trajectory(trace.states, twin_leads, decisions, rewards, view)
    return replace(own, group=episode.group, truncated=not trace.is_over, start=trace.start)


def to_trajectories(
    episodes: Sequence[PairedEpisode], rewards: Sequence[Sequence[float]], view: View
) -> list[Trajectory]:
    """Return a trajectory for each episode, and then one for each choice of a starting size.

    Such a choice is a short episode of its own, whose last step earns all that its episode did.
    """
    paid = list(zip(episodes, rewards, strict=True))
    choices = (_choice(each, sum(own), view) for each, own in paid if each.trace.offers)
    return [*(to_trajectory(each, own, view) for each, own in paid), *choices]


def _choice(episode: PairedEpisode, total: float, view: View) -> Trajectory:
    ladder, answers = episode.trace.states[0].signals.metrics.ladder, episode.trace.offers
    offers = [offer_of(ladder[: rung + 1]) for rung in range(len(answers))]
    states, rewards = [*offers, offers[-1]], [0.0] * (len(answers) - 1) + [total]
    own = _trajectory(states, [[0.0, 0.0]] * len(states), answers, rewards, view)
    return replace(own, group=episode.group, start=None)


def _trajectory(
    states: Sequence[HostState],
    twin_leads: Sequence[Sequence[float]],
    decisions: Sequence[TamiyoDecision],
    rewards: Sequence[float],
    view: View,
) -> Trajectory:
    space, is_offer = view.space(states[0].reports), states[0].signals.metrics.is_offer
    masks = [view.offered(masks_of(state), state.signals, state.reports) for state in states[:-1]]
    return Trajectory(
        torch.tensor([view.observe(state.signals, state.reports) for state in states]),
        torch.tensor(twin_leads),
        torch.tensor([space.legal(mask) for mask in masks]),
        torch.tensor([space.encode(each.action, is_offer) for each in decisions]),
        torch.tensor([each.log_prob for each in decisions]),
        torch.tensor(rewards),
        space,
        torch.tensor(space.affordable(masks[0])),
    )


def padded(tensors: Sequence[Tensor], filler: float = 0) -> Tensor:
    """Stack tensors, padding each to the largest size on every axis."""
    sizes = map(max, zip(*(each.shape for each in tensors), strict=True))
    stacked = tensors[0].new_full((len(tensors), *sizes), filler)
    for room, tensor in zip(stacked, tensors, strict=True):
        room[tuple(map(slice, tensor.shape))] = tensor
    return stacked


class RolloutBuffer:
    """The buffer batches one PPO iteration's episodes as padded tensors, for the policy update.

    A state's value is `offset + scale × the value head`. The offset is the mean total reward of the
    other episodes in the group, less what this one has earned so far. That removes the luck of the
    group's host, and the noise of the latest validation, from the advantage. The head then has the
    same job on every task: to predict by how many standard deviations the episode beats its peers.

    With `start_small`, each episode's choice of a size is a short episode too, in a later row.

    Attributes:
        observations: (episodes, steps + 1, features), not normalised.
        actions: (episodes, steps, 8), each head's index.
        log_probs: (episodes, steps), of the actions as they were drawn.
        rewards: (episodes, steps).
        valid: (episodes, steps), false after an episode's end.
    """

    def __init__(self, trajectories: Sequence[Trajectory], usual_total: float = 0.0) -> None:
        def stacked(name: str) -> Tensor:
            return padded([getattr(trajectory, name) for trajectory in trajectories])

        self.spaces = [trajectory.space for trajectory in trajectories]
        self.observations = stacked("observations")  # (E, T + 1, features)
        self.legal = stacked("legal")
        self.affordable = stacked("affordable")[:, None]
        self.actions = stacked("actions")
        self.log_probs = stacked("log_probs")
        self.rewards = stacked("rewards")  # (E, T)
        lengths = torch.tensor([len(trajectory.rewards) for trajectory in trajectories])[:, None]
        truncated = torch.tensor([trajectory.truncated for trajectory in trajectories])[:, None]
        time = torch.arange(self.rewards.size(1) + 1)
        self.valid = time[:-1] < lengths  # (E, T)
        self.legal[~self.valid] = True
        self.has_value = (time < lengths) | ((time == lengths) & truncated)  # (E, T + 1)

        totals = self.rewards.sum(1)
        groups = torch.tensor([each.group for each in trajectories])
        expected = _peer_means(totals, trajectories, usual_total)
        earned = torch.nn.functional.pad(self.rewards.cumsum(1), (1, 0))  # (E, T + 1)
        self.value_scale = _spreads(totals - expected, groups)[:, None]  # (E, 1)
        self.value_offset = expected[:, None] - earned
        standing = (-self.value_offset / self.value_scale).asinh()
        self.privileged = torch.cat([stacked("twin_leads"), standing[..., None]], -1)

    def evaluate_actions(self, network: PolicyNetwork) -> tuple[Tensor, Tensor, Tensor]:
        """Return the values, log-probabilities and entropies of the stored steps, with grad.

        Args:
            network: The network that is being trained.

        Returns:
            Each step's value, the log-probability of its action, and the entropy, summed over the
            heads as a fraction of each one's maximum. All are (episodes, steps).
        """
        choice, head = evaluate(network, self)
        return self.values(head)[:, :-1], choice.log_probs.sum(-1), choice.entropies.sum(-1)

    def values(self, head: Tensor) -> Tensor:
        """Return state values in reward units, by rescaling the value head's normalised output."""
        return (self.value_offset + self.value_scale * head) * self.has_value


def evaluate(network: PolicyNetwork, buffer: RolloutBuffer) -> tuple[Choice, Tensor]:
    """Replay a buffer's actions, and return their distributions and the value head's output."""
    features, _ = network(buffer.observations)  # (E, T + 1, memory); each row starts afresh
    choice = network.replay(features[:, :-1], buffer.legal, buffer.actions, buffer.affordable)
    return choice, network.value(features, buffer.privileged)


def _peer_means(totals: Tensor, trajectories: Sequence[Trajectory], usual: float) -> Tensor:
    """Return, for each episode, the mean total reward of its nearest peers.

    Those are the others of its group with the same starting size; failing that, the others of its
    group, or else of its round. An episode without any peers gets `usual`.
    """

    def same(values: Sequence[int]) -> Tensor:
        return torch.tensor(values)[:, None] == torch.tensor(values)

    kind = same([each.start is None for each in trajectories]).fill_diagonal_(False)
    group = kind & same([each.group for each in trajectories])
    means = torch.full_like(totals, usual)
    for peers in kind, group, group & same([each.start or 0 for each in trajectories]):
        count = peers.sum(1)
        means = torch.where(count > 0, (peers * totals).sum(1) / count.clamp(min=1), means)
    return means


def _spreads(deviations: Tensor, groups: Tensor) -> Tensor:
    """Return each episode's reward scale: the root mean square of its group's deviations.

    Each group needs its own scale, since growth is worth 40 points on one host and 1 on the next.
    It is at least a tenth of the round's, and an episode that is alone gets the round's.
    """
    overall, spreads = deviations.square().mean().sqrt(), torch.empty_like(deviations)
    for group in groups.unique():
        own = deviations[groups == group]
        spreads[groups == group] = own.square().mean().sqrt() if len(own) > 1 else overall
    return spreads.clamp(min=overall / 10).clamp(min=1e-3)


def generalized_advantages(
    rewards: Tensor, values: Tensor, valid: Tensor, gamma: float, gae_lambda: float
) -> Tensor:
    """Compute generalised advantage estimates (GAE) along each row.

    `values` has one more column than `rewards`, and is 0 at a terminal state.
    """
    errors = (rewards + gamma * values[:, 1:] - values[:, :-1]) * valid
    advantages = errors.clone()
    for step in reversed(range(rewards.size(1) - 1)):
        advantages[:, step] += gamma * gae_lambda * advantages[:, step + 1]
    return advantages

"""This module defines a Gymnasium environment whose agent adds modules to a model as it trains."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.error import InvalidAction, ResetNeeded
from numpy.typing import NDArray

from esper.config import TrainingConfig
from esper.leyline.actions import FactoredAction, LifecycleOp
from esper.leyline.reports import Reports
from esper.leyline.rules import LifecycleRules
from esper.leyline.signals import TrainingSignals
from esper.leyline.traces import EpisodeTrace, HostState, PairedEpisode
from esper.seeding import RngSeeds, single_thread
from esper.simic.rewards import check_reward, reward_parts
from esper.simic.scenario import load_scenario
from esper.tamiyo.baselines import NeverTamiyo
from esper.tamiyo.features import Features, observe
from esper.tamiyo.masks import ActionMasks, why_illegal
from esper.tamiyo.space import HEADS, ActionSpace
from esper.tamiyo.users import users_features
from esper.tolaria.episode import Episode
from esper.tolaria.groups import run_episodes
from esper.tolaria.rollback import check_twin
from esper.tolaria.setup import EpisodeSpec
from esper.workers.placement import place

Observation = NDArray[np.float32]
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]
Predict = Callable[[Observation, Mask], Indices]
LIMIT = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Codec:
    """This class converts Esper's observations, masks and actions to and from Gymnasium arrays.

    The op and the slot share the first head. Which slots are legal depends on the op, and masks
    for one head at a time could not say so.
    """

    space: ActionSpace
    features: Features

    @property
    def heads(self) -> dict[str, tuple[Any, ...]]:
        """Return the possible values of each dimension of the MultiDiscrete action, by name."""
        wait, *others = LifecycleOp
        moves = (wait, ""), *((op, slot) for op in others for slot in self.space.slots)
        return {"move": moves, **{head: self.space.values[head] for head in HEADS[2:]}}

    def observation(self, signals: TrainingSignals, reports: Reports) -> Observation:
        """Return the model's training statistics as the agent's float32 observation vector."""
        values = np.array(observe(signals, reports, self.features))
        return values.clip(-LIMIT, LIMIT).astype(np.float32)

    def mask(self, masks: ActionMasks) -> Mask:
        """Return a flat boolean action mask, which is true for each legal value of each head."""
        moves, blueprints, *others = self.heads.values()
        legal = [op is LifecycleOp.WAIT or slot in masks.slots_for[op] for op, slot in moves]
        free = masks.slots_for[LifecycleOp.GERMINATE]
        legal += [not free or any(masks.affords(s, name) for s in free) for name in blueprints]
        return np.array(legal + [True] * sum(map(len, others)))

    def action(
        self, indices: Indices, state: HostState, masks: ActionMasks
    ) -> tuple[FactoredAction, str | None]:
        """Decode Gymnasium's indices to an action, or to a no-op and a reason if it is illegal."""
        move, *details = map(int, indices)
        op, slot = self.heads["move"][move]
        first = self.space.encode(FactoredAction(op, slot, self.space.blueprints[0]))[:2]
        action = self.space.decode([*first, *details])
        reason = why_illegal(action, state.signals, state.reports, masks)
        return FactoredAction() if reason else action, reason


@dataclass(frozen=True)
class AgentPolicy:
    """This class lets an agent trained in Gymnasium decide which modules `esper.grow` adds."""

    codec: Codec
    predict: Predict
    lifecycle_rules: LifecycleRules  # `grow` plays it under these

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> FactoredAction:
        """Return the agent's action for the current state, or a no-op if that action is illegal."""
        indices = self.predict(self.codec.observation(signals, reports), self.codec.mask(masks))
        return self.codec.action(indices, HostState(signals, reports), masks)[0]


class GrowthEnv(gymnasium.Env[Observation, Indices]):
    """In this Gymnasium environment, each episode trains one model while the agent adds modules.

    Attributes:
        feature_names: What each entry of an observation is.
        action_heads: For each entry of an action, the values that it indexes.
    """

    def __init__(self, config: TrainingConfig) -> None:
        self._config = config = TrainingConfig.from_dict(config.to_dict())
        check_reward(config.rewards)
        users_features(config.features.chosen)  # a mistake in them is refused before data is read
        scenario = load_scenario(config, hosts=1)
        self._setup = scenario.setup.to(torch.device(place(scenario.hardware, 1).devices[0]))
        self.feature_names = list(map(str, scenario.features))
        self._codec = Codec(scenario.host.space, scenario.features)
        self.action_heads = self._codec.heads
        self.observation_space = gymnasium.spaces.Box(-LIMIT, LIMIT, (len(self.feature_names),))
        self.action_space = gymnasium.spaces.MultiDiscrete([*map(len, self.action_heads.values())])
        self.spec = EnvSpec("esper/Growth-v0", "esper:make_env", kwargs={"config": config})
        self._rng_seed: int | None = None
        self._played = 0  # episodes since that seed was set
        self._episode: Episode | None = None
        self._twins: dict[int, EpisodeTrace] = {}  # the latest group's, by its `rng_seed`

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Begin an episode on an untrained model, and return the first observation.

        As in policy training, `group_size` episodes in a row share a host and its ungrown twin.
        """
        super().reset(seed=seed)
        if seed is not None or self._rng_seed is None:
            self._rng_seed = int(self.np_random.integers(2**32)) if seed is None else seed
            self._played = 0
        self.close()
        config = self._config
        rounds_done, env = divmod(self._played, config.envs)
        path = rounds_done + 1, env // config.group_size, env
        rng_seeds = RngSeeds.for_training(self._rng_seed, *path, config.share_seed_weights)
        spec = EpisodeSpec(rng_seeds, NeverTamiyo)
        with single_thread():
            self._episode = Episode(self._setup.for_group(spec), spec)
        self._played += 1
        return self._observation(), {}

    def step(self, action: Indices) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Apply an action, train and score the model, and return Gymnasium's step tuple.

        For an illegal action, `info` gives the reason.
        """
        episode = self._running()
        if episode.done:
            raise ResetNeeded("The episode is over. Call reset().")
        if np.asarray(action) not in self.action_space:
            raise InvalidAction(f"{action!r} is not in {self.action_space}.")
        chosen, reason = self._codec.action(action, episode.state, episode.masks)
        with single_thread():
            metrics = episode.step(chosen).signals.metrics
            paired = self._beside_twin(episode)
        paid = {name: part[-1] for name, part in reward_parts(paired, self._config.rewards).items()}
        info = {
            "illegal_action": reason is not None,
            "reason": reason or "",
            "reward_parts": paid,
            "val_quality": metrics.val_quality,
            "params": metrics.params,
            **({"gain": paired.gain} if episode.done else {}),
        }
        return self._observation(), sum(paid.values()), episode.done, False, info

    def action_masks(self) -> Mask:
        """Return which values of each action head are legal now.

        Returns:
            A flag for each value of each head, in one row, as sb3-contrib reads them.
        """
        return self._codec.mask(self._running().masks)

    def as_policy(self, predict: Predict) -> AgentPolicy:
        """Return a policy for `esper.grow` or `esper.attach` that calls an agent's `predict`.

        Args:
            predict: From an observation and its masks, an action.

        Returns:
            An object that `grow` and `attach` take as `policy`. Like a run's, it keeps `max_seeds`,
            `advance`, `gates` and the blueprints' settings.
        """
        return AgentPolicy(self._codec, predict, self._setup.settings.rules)

    def close(self) -> None:
        """End the current episode and free its model."""
        if self._episode:
            self._episode.model.stop_growing()  # or its memory would wait for the garbage collector
        self._episode = None

    def _running(self) -> Episode:
        if self._episode is None:
            raise ResetNeeded("Call reset() first.")
        return self._episode

    def _observation(self) -> Observation:
        state = self._running().state
        return self._codec.observation(state.signals, state.reports)

    def _beside_twin(self, episode: Episode) -> PairedEpisode:
        """Return the episode so far, paired with the same training with no modules added."""
        group = episode.spec.rng_seeds.group
        if group not in self._twins:
            (twin,) = run_episodes(self._setup, [episode.spec])
            check_twin(twin, self._config.task.lr, self._config.vary_hosts)
            self._twins = {group: twin}
        twin, states, steps = (
            self._twins[group],
            episode.controller.states,
            episode.controller.steps,
        )
        if episode.done:
            return PairedEpisode(episode.trace(), twin, 0, self._config.rent_weight)
        twin = replace(twin, states=twin.states[: len(states)], steps=twin.steps[: len(steps)])
        own = replace(twin, states=states, steps=steps)
        return PairedEpisode(own, twin, 0, self._config.rent_weight)

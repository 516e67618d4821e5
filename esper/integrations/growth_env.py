"""This module defines Gymnasium environments whose agent sizes and grows a model as it trains."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Generic, Protocol, TypeVar

import gymnasium
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.error import InvalidAction, ResetNeeded

from esper.config import TrainingConfig
from esper.errors import ConfigError
from esper.leyline.actions import FactoredAction
from esper.leyline.reports import Rung
from esper.leyline.traces import EpisodeTrace, HostState, PairedEpisode
from esper.seeding import RngSeeds, single_thread
from esper.simic.rewards import check_reward, reward_parts
from esper.simic.scenario import load_scenario
from esper.tamiyo.agents import LIMIT, AgentPolicy, Codec, Indices, Mask, Observation, Predict
from esper.tamiyo.baselines import NeverTamiyo
from esper.tamiyo.masks import ActionMasks, masks_of
from esper.tamiyo.offers import offer_of
from esper.tamiyo.users import users_features
from esper.tasks.recorded.runs import RecordedHost
from esper.tasks.recorded.task import RecordedTask
from esper.tolaria.episode import Episode
from esper.tolaria.groups import run_episodes
from esper.tolaria.replaying import Node, first_node
from esper.tolaria.rollback import check_twin
from esper.tolaria.setup import EpisodeSpec
from esper.workers.placement import place

Outcome = tuple[Observation, float, dict[str, Any]]  # of a step: its observation, reward and info


class Running(Protocol):
    """This is what an environment reads of an episode, whether it is trained or looked up."""

    @property
    def state(self) -> HostState:
        """This is the latest state."""

    @property
    def masks(self) -> ActionMasks:
        """These are the actions that are legal in it."""

    @property
    def done(self) -> bool:
        """This tells whether every step has been taken."""


R = TypeVar("R", bound=Running)


class BaseEnv(gymnasium.Env[Observation, Indices], ABC, Generic[R]):
    """In this Gymnasium environment, each episode trains one model while the agent grows it.

    With `start_small`, the first steps offer the model's sizes from the whole down, and pay
    nothing. The move `wake` accepts one.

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
        self._rng_seed: int | None = None
        self._played = 0  # episodes since that seed was set
        self._ladder: Sequence[Rung] = ()
        self._offer: HostState | None = None  # until a size is accepted
        self._episode: R | None = None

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
        self._played += 1
        self._ladder, info = self._draw(rng_seeds, options or {})
        return self._offer_or_start(0, accepted=False), info

    def step(self, action: Indices) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Apply an action, train and score the model, and return Gymnasium's step tuple.

        For an illegal action, `info` gives the reason.
        """
        state, masks = self._now()
        if self._episode and self._episode.done:
            raise ResetNeeded("The episode is over. Call reset().")
        if np.asarray(action) not in self.action_space:
            raise InvalidAction(f"{action!r} is not in {self.action_space}.")
        chosen, reason = self._codec.action(action, state, masks)
        legality = {"illegal_action": reason is not None, "reason": reason or ""}
        if self._episode is None:
            rung = state.signals.metrics.rung - chosen.wakes
            return self._offer_or_start(rung, chosen.wakes), 0.0, False, False, legality
        observation, reward, info = self._advance(self._episode, chosen)
        return observation, reward, self._episode.done, False, legality | info

    def action_masks(self) -> Mask:
        """Return which values of each action head are legal now.

        Returns:
            A flag for each value of each head, in one row, as sb3-contrib reads them.
        """
        return self._codec.mask(self._now()[1])

    def as_policy(self, predict: Predict) -> AgentPolicy:
        """Return a policy for `grow`, `attach` or `evaluate` that calls an agent's `predict`.

        Args:
            predict: From an observation and its masks, an action.

        Returns:
            An object that `grow` and `attach` take as `policy`, and `evaluate` as its run. Like a
            run's, it keeps `max_seeds`, `advance`, `gates` and the blueprints' settings.
        """
        return AgentPolicy(self._codec, predict, self._setup.settings.rules, self._config)

    def close(self) -> None:
        """End the current episode."""
        self._episode = self._offer = None

    @abstractmethod
    def _draw(
        self, rng_seeds: RngSeeds, options: dict[str, Any]
    ) -> tuple[Sequence[Rung], dict[str, Any]]:
        """Draw the next host, and return its sizes and what `reset` tells of it."""

    @abstractmethod
    def _start(self, rung: int) -> R:
        """Begin to train that host at one of its sizes."""

    @abstractmethod
    def _advance(self, episode: R, action: FactoredAction) -> Outcome:
        """Take one step of the episode."""

    def _offer_or_start(self, rung: int, accepted: bool) -> Observation:
        if accepted or rung >= len(self._ladder) - 1:
            self._offer, self._episode = None, self._start(rung)
            return self._observation(self._episode.state)
        self._offer, observation = self._offered(rung)
        return observation

    def _offered(self, rung: int) -> tuple[HostState, Observation]:
        offer = offer_of(self._ladder[: rung + 1])
        return offer, self._observation(offer)

    def _now(self) -> tuple[HostState, ActionMasks]:
        if self._episode:
            return self._episode.state, self._episode.masks
        if self._offer is None:
            raise ResetNeeded("Call reset() first.")
        return self._offer, _OFFERS_MASKS

    def _observation(self, state: HostState) -> Observation:
        return self._codec.observation(state.signals, state.reports)

    def _outcome(self, own: EpisodeTrace, twin: EpisodeTrace) -> Outcome:
        """Return what the latest step of a run earned, beside as many steps of its twin."""
        steps, state = len(own.steps), own.states[-1]
        twin = replace(twin, states=twin.states[: steps + 1], steps=twin.steps[:steps])
        paired = PairedEpisode(own, twin, 0, self._config.rent_weight)
        paid = {name: part[-1] for name, part in reward_parts(paired, self._config.rewards).items()}
        info = {
            "reward_parts": paid,
            "val_quality": state.signals.metrics.val_quality,
            "params": own.params,
            **({"gain": paired.gain} if own.is_over else {}),
        }
        return self._observation(state), sum(paid.values()), info


_OFFERS_MASKS = masks_of(offer_of([Rung("", 1, 1, 1, 1, 1, 1, None)]))  # the same for every size


class GrowthEnv(BaseEnv[Episode]):
    """This environment trains real models. `esper.make_env` builds it."""

    def __init__(self, config: TrainingConfig) -> None:
        super().__init__(config)
        self.spec = EnvSpec("esper/Growth-v0", "esper:make_env", kwargs={"config": self._config})
        self._twins: dict[int, EpisodeTrace] = {}  # the latest group's, by its `rng_seed`

    def close(self) -> None:
        """End the current episode and free its model."""
        if self._episode:
            self._episode.model.stop_growing()  # or its memory would wait for the garbage collector
        super().close()

    @single_thread()
    def _draw(
        self, rng_seeds: RngSeeds, options: dict[str, Any]
    ) -> tuple[Sequence[Rung], dict[str, Any]]:
        self._spec = EpisodeSpec(rng_seeds, NeverTamiyo)
        self._drawn = self._setup.for_group(self._spec)
        return self._drawn.rungs, {}

    @single_thread()
    def _start(self, rung: int) -> Episode:
        return Episode(self._drawn.starting_at(rung), self._spec)

    @single_thread()
    def _advance(self, episode: Episode, action: FactoredAction) -> Outcome:
        episode.step(action)
        if (group := self._spec.rng_seeds.group) not in self._twins:
            (twin,) = run_episodes(self._setup, [self._spec])
            check_twin(twin, self._config.task.lr, self._config.vary_hosts)
            self._twins = {group: twin}
        twin, own = self._twins[group], episode.controller
        so_far = replace(twin, states=own.states, steps=own.steps)
        return self._outcome(episode.trace() if episode.done else so_far, twin)


class RecordedGrowthEnv(BaseEnv[Node]):
    """This environment looks its episodes up in recorded runs, and trains nothing.

    `reset` takes the options `host`, an index into `hosts`, and `repeat`. Its `info` gives both,
    and the host's `optimum`: the highest gain that any recorded plan has on that repeat.

    Attributes:
        hosts: The recorded hosts of its split.
    """

    def __init__(self, config: TrainingConfig, split: str = "train") -> None:
        super().__init__(config)
        assert isinstance(self._setup.task, RecordedTask)
        self._task, self._split = self._setup.task, split
        self.hosts = self._task.hosts(split)
        self._outcomes: dict[Node, Outcome] = {}
        self._twins: dict[Node, EpisodeTrace] = {}  # by its first state
        self._offers: dict[tuple[RecordedHost, int], tuple[HostState, Observation]] = {}

    def _draw(
        self, rng_seeds: RngSeeds, options: dict[str, Any]
    ) -> tuple[Sequence[Rung], dict[str, Any]]:
        host, repeat = self._task.draw(rng_seeds, self._split)
        limits = {"host": len(self.hosts), "repeat": len(host.stored_repeats)}
        for key, value in options.items():
            if key not in limits:
                raise ConfigError(f"reset takes the options host and repeat; got {key!r}.")
            if value not in range(limits[key]):
                raise ConfigError(f"{key} must be from 0 to {limits[key] - 1}; got {value!r}.")
        self._host = host = self.hosts[options["host"]] if "host" in options else host
        self._repeat = repeat = options.get("repeat", repeat)
        optimum = max(host.gains(repeat, self._config.rent_weight))
        return host.ladder, {"host": self.hosts.index(host), "repeat": repeat, "optimum": optimum}

    def _offered(self, rung: int) -> tuple[HostState, Observation]:
        if (key := (self._host, rung)) not in self._offers:
            self._offers[key] = super()._offered(rung)
        offer, observation = self._offers[key]
        return offer, observation.copy()

    def _start(self, rung: int) -> Node:
        return first_node(self._host, self._repeat, rung)

    def _advance(self, episode: Node, action: FactoredAction) -> Outcome:
        self._episode = node = episode.after(action)
        if node not in self._outcomes:
            self._outcomes[node] = self._outcome(node.trace(), self._twin())
        observation, reward, info = self._outcomes[node]
        return observation.copy(), reward, info | {"reward_parts": dict(info["reward_parts"])}

    def _twin(self) -> EpisodeTrace:
        first = node = self._start(0)
        if first not in self._twins:
            while not node.done:
                node = node.after(FactoredAction())
            self._twins[first] = node.trace()
        return self._twins[first]

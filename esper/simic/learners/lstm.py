"""Tamiyo's network, taught by PPO."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from esper.files import full_path
from esper.leyline.events import Update
from esper.leyline.traces import PairedEpisode
from esper.simic.buffer import RolloutBuffer, to_trajectory
from esper.simic.cloning import clone_decisions
from esper.simic.learners.base import Learner
from esper.simic.policies import policies_in
from esper.simic.policy_file import check_fit, load_policy, new_network, policy_fit, save_policy
from esper.simic.ppo import PPOAgent
from esper.simic.rewards import episode_rewards
from esper.simic.seeding import Stream, derive
from esper.simic.warm_start import lessons
from esper.simic.workers.pool import Pool
from esper.simic.world import World
from esper.tamiyo.learned import LearnedTamiyo
from esper.tamiyo.policy import PolicyFactory


class PPOLearner(Learner):
    def __init__(self, world: World, fresh: bool = True) -> None:
        self._world, config = world, world.config
        if config.policy.warm_start == "heuristic":
            policies_in(world).baseline("heuristic")  # checks its settings, before any work
        if start := fresh and config.policy.init_from:
            self.network = load_policy(full_path(start), world)
        else:
            self.network = new_network(policy_fit(world), derive(config.seed, Stream.NETWORK))
        self.agent = PPOAgent(
            self.network,
            config.ppo,
            config.ppo_updates_per_batch,
            config.entropy_anneal_episodes,
            config.hardware.compile,
        )

    def prepare(self, pool: Pool) -> None:
        if self._world.config.policy.warm_start:
            clone_decisions(self.network, self._buffer(lessons(self._world, pool)))

    def policies(self, number: int) -> Sequence[PolicyFactory]:
        config = self._world.config
        return [
            partial(LearnedTamiyo, self.network, use_telemetry=config.use_telemetry)
        ] * config.n_envs

    def learn(self, episodes: Sequence[PairedEpisode], debug: bool = False) -> Update:
        return self.agent.update(self._buffer(episodes), debug)

    def state_dict(self) -> dict[str, Any]:
        return {"fit": policy_fit(self._world), **self.agent.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_fit(state["fit"], self._world, "the checkpoint")
        self.agent.load_state_dict(state)

    def save(self, run_dir: Path) -> None:
        save_policy(self.network, self._world, run_dir)

    def _buffer(self, episodes: Sequence[PairedEpisode]) -> RolloutBuffer:
        config, space = self._world.config, self.network.space
        trajectories = [
            to_trajectory(each, episode_rewards(each, config.rewards), space, config.use_telemetry)
            for each in episodes
        ]
        return RolloutBuffer(trajectories, self.agent.usual_total)

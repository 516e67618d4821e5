"""The learning side of a run: who decides in the next round, and what a round teaches them."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from esper.leyline.traces import PairedEpisode
from esper.simic.buffer import RolloutBuffer, to_trajectory
from esper.simic.environment import World
from esper.simic.policies import fixed_policy, new_network, save_policy
from esper.simic.ppo import PPOAgent
from esper.tamiyo.learned import LearnedTamiyo
from esper.tamiyo.policy import PolicyFactory


class Learner:
    """For a policy other than `lstm` there is no agent, and nothing to learn or to save."""

    def __init__(self, world: World) -> None:
        self._world, config = world, world.config
        self.agent: PPOAgent | None = None
        self.policy: PolicyFactory
        if config.policy.name != "lstm":
            self.policy = fixed_policy(config.policy.name, world)
            return
        network = new_network(world)
        self.policy = partial(LearnedTamiyo, network, use_telemetry=config.use_telemetry)
        self.agent = PPOAgent(
            network,
            config.ppo,
            config.ppo_updates_per_batch,
            config.entropy_anneal_episodes,
            config.hardware.compile,
        )

    def learn(
        self, episodes: Sequence[PairedEpisode], rewards: Sequence[Sequence[float]]
    ) -> dict[str, float]:
        if self.agent is None:
            return {}
        space, telemetry = self.agent.network.space, self._world.config.use_telemetry
        trajectories = [
            to_trajectory(episode, paid, space, telemetry)
            for episode, paid in zip(episodes, rewards, strict=True)
        ]
        return self.agent.update(RolloutBuffer(trajectories))

    def save(self, run_dir: Path) -> None:
        if self.agent is not None:
            save_policy(self.agent.network, self._world, run_dir)

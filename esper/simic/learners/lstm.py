"""This module trains the policy network, by PPO or by a user's learning rule."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from esper.errors import ConfigError
from esper.leyline.events import Update
from esper.leyline.measures import counted
from esper.leyline.traces import PairedEpisode
from esper.runs.folder import POLICY_FILE
from esper.seeding import Stream, derive
from esper.simic.buffer import RolloutBuffer, Trajectory, to_trajectories
from esper.simic.learners import Learner, Rewards
from esper.simic.learners.users import UsersAgent
from esper.simic.ppo import PPOAgent
from esper.simic.race import Race, race_caveats, race_for
from esper.simic.scenario import Scenario
from esper.tamiyo.fit import PolicyFit
from esper.tamiyo.heads import PolicyNetwork
from esper.tamiyo.plans import PlannedTamiyo
from esper.tamiyo.policy import PolicyFactory
from esper.tamiyo.policy_file import Fit, fit_from, read_policy, save_policy


class PPOLearner(Learner):
    """This learner pretrains the policy network, then updates it by PPO after each iteration."""

    def __init__(self, scenario: Scenario, fresh: bool = True) -> None:
        self._config, self._host = config, host = scenario.config, scenario.host
        self._scenario, settings = scenario, config.policy
        self._race = race_for(scenario)
        fit = self._new_fit()
        if fresh and settings.init_from:
            saved = read_policy(Path(settings.init_from), [str(settings.network._target_)])
            if saved.fit.kind != fit.kind:
                raise ConfigError(
                    f"To train the policy in {saved.path}, set policy={saved.fit.kind}."
                )
            saved.fit.check(str(saved.path), host, to_train_as=fit)
            self._adopt(saved.network, saved.fit)
        else:
            self._adopt(fit.new_network(derive(config.seed, Stream.NETWORK)), fit)

    def caveats(self, run_dir: Path) -> list[str]:
        """Return a warning if the race is replaced, or is too short to try every seed."""
        return race_caveats(self._config, self._race)

    def announcement(self) -> str | None:
        """Return a message on how many iterations will try fixed lists of modules, or None."""
        if self._race:
            rounds = counted(self._race.rounds_left, "round races", "rounds race")
            return f"{rounds} simple plans. The policy starts from the winner."
        return None

    def is_warming_up(self) -> bool:
        """Tell whether fixed lists of modules to add are still being compared, ahead of PPO."""
        return self._race is not None

    def policies(self, number: int) -> Sequence[PolicyFactory]:
        """Return each environment's policy: the network or, in early rounds, scripted actions."""
        envs = self._config.envs
        if self._race:
            return [partial(PlannedTamiyo, each.plan()) for each in self._race.entrants(envs)]
        return [self._fit.player(self.network)] * envs

    def learn(
        self, episodes: Sequence[PairedEpisode], rewards: Rewards, debug: bool = False
    ) -> Update:
        """Update the network by PPO or, in warm-up, by imitating the best fixed list of modules."""
        trajectories, race = self._trajectories(episodes, rewards), self._race
        if not race:
            return self.agent.update(RolloutBuffer(trajectories, self.agent.usual_total), debug)
        race.record(trajectories)
        if not race.rounds_left:
            race.teach(self.network)
            self._race = None
        return Update()

    def state_dict(self) -> dict[str, Any]:
        """Return the network's specification, the agent's state, and any warm-up results."""
        race = {"race": self._race.state_dict()} if self._race else {}
        return {"fit": asdict(self._fit), **race, **self.agent.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a checkpoint, rebuilding the network if its saved specification differs."""
        fit = fit_from(state["fit"])
        fit.check("the checkpoint", self._host, to_train_as=self._fit)
        if fit != self._fit:  # its features, blueprints or seeds' learning rate differ
            self._adopt(fit.new_network(), fit)
        self.agent.load_state_dict(state)
        self._race = Race.from_state_dict(state["race"]) if "race" in state else None

    def save(self, run_dir: Path) -> None:
        """Write the policy network's weights and specification to the run's folder."""
        save_policy(self.network, self._fit, run_dir)

    def finish(self, run_dir: Path) -> str | None:
        """Save a policy that imitates the race's leader, if the run ends before its race does.

        The checkpoint keeps the untaught network, so that a resume goes on with the race.
        """
        if not (self._race and self._race.played):
            return None
        self._race.teach(network := deepcopy(self.network))
        save_policy(network, self._fit, run_dir)
        return (
            f"The run ended with {counted(self._race.rounds_left, 'round', 'rounds')} of the race "
            f"to go, so {POLICY_FILE} only imitates the best plan so far. Raise rounds to train it."
        )

    def _new_fit(self) -> Fit:
        config, host = self._config, self._host
        return PolicyFit(
            host.topology,
            list(host.space.slots),
            list(host.space.blueprints),
            self._scenario.built_in_features,
            config.memory_size,
            asdict(config.policy.network),
            config.features.chosen,
            config.blueprints.kwargs,
        )

    def _adopt(self, network: PolicyNetwork, fit: Fit) -> None:
        config, self.network, self._view = self._config, network, fit.view
        self._fit = replace(fit, unseen_rate=self._scenario.setup.settings.rate_while_unseen)
        self.agent: PPOAgent | UsersAgent
        if not config.learner.is_built_in:
            self.agent = UsersAgent(network, config.learner, config.seed)
            return
        self.agent = PPOAgent(
            network,
            config.ppo,
            config.ppo_epochs,
            config.entropy_anneal_rounds,
            config.hardware.compile,
        )

    def _trajectories(
        self, episodes: Sequence[PairedEpisode], rewards: Rewards
    ) -> list[Trajectory]:
        return to_trajectories(episodes, rewards, self._view)

"""This module trains the policy that predicts how much each possible new module would help."""

from collections.abc import Callable
from itertools import chain
from pathlib import Path

from esper.errors import ConfigError
from esper.seeding import Stream, derive
from esper.simic.fitting import examples_of, fit_gains
from esper.simic.fork_files import fork_caveats, gather_forks
from esper.simic.learners.lstm import PPOLearner
from esper.tamiyo.features import SIZE_FEATURES
from esper.tamiyo.slotwise.features import FEATURES
from esper.tamiyo.slotwise.fit import SlotwiseFit
from esper.tamiyo.slotwise.network import SlotwiseNetwork
from esper.workers.pool import Pool


class SlotwiseLearner(PPOLearner):
    """This learner pretrains a policy to predict how much new modules help, then runs PPO."""

    def caveats(self, run_dir: Path) -> list[str]:
        """Return the race's warnings, and one if the kept forks were not played by this code."""
        uses_forks = self._config.policy.warm_start == "forks"
        about_forks = fork_caveats(self._scenario, run_dir) if uses_forks else []
        return [*super().caveats(run_dir), *about_forks]

    def prepare(self, pool: Pool, run_dir: Path, say: Callable[[str], None]) -> None:
        """Pretrain the policy network to predict how much new modules help, if it is asked to."""
        config, network = self._config, self.network
        if config.policy.warm_start != "forks":
            return
        forks = gather_forks(self._scenario, pool, run_dir, say)
        hosts = [examples_of(own, self._view, config.rent_weight) for own in forks]
        if len(hosts := list(filter(None, hosts))) < 2:
            raise ConfigError("A fit needs forks of two hosts. Raise policy.warm_start_rounds.")
        assert isinstance(network, SlotwiseNetwork)
        say(f"Fitting the expected gains to the forks of {len(hosts):,} hosts.")
        rng_seed = derive(config.seed, Stream.WARM_START, Stream.NETWORK)
        fit_gains(network, list(chain(*hosts)), rng_seed)

    def _new_fit(self) -> SlotwiseFit:
        config = self._config
        return SlotwiseFit(
            config.memory_size,
            config.blueprints.kwargs,
            features=[*(SIZE_FEATURES if config.starts_small else ()), *FEATURES],
            users_features=config.features.chosen,
        )

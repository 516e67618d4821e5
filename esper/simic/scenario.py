"""This module checks a run's settings, loads its data and chooses its hardware."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from esper.config import HardwareConfig, PolicyConfig, TrainingConfig
from esper.errors import ConfigError, not_registered
from esper.kasmina.hosts.layers import Blueprint
from esper.kasmina.seeds.registry import BUILT_IN as TOPOLOGIES
from esper.kasmina.seeds.registry import BlueprintRegistry, blueprints_of, configured
from esper.leyline.events import RanOn
from esper.tamiyo.features import Features, feature_names
from esper.tamiyo.policy import HostSpec, PolicyFactory
from esper.tamiyo.resolver import PolicyChoice, resolve_policy, rules_of
from esper.tamiyo.users import users_features
from esper.tasks.fusing import with_kernels
from esper.tasks.images.task import ImageTask
from esper.tasks.mix import Mix, mix_of
from esper.tasks.recorded.task import RecordedTask
from esper.tasks.registry import load_task
from esper.tasks.task import Task
from esper.tolaria.settings import EpisodeSettings
from esper.tolaria.setup import EpisodeSetup
from esper.workers.choosing import Choice, check_hardware, choose
from esper.workers.memory import check_memory, workload_of

_VARIED_TASK = "assorted"
NO_SIZING = "start_small is set, but no size is chosen, because {}."


@dataclass(frozen=True)
class Scenario:
    """A scenario builds a run's episodes and policies from its settings, data and hardware."""

    config: TrainingConfig
    task: Task
    blueprints: Mapping[str, Blueprint]
    choice: Choice
    mix: Mix | None = None

    @property
    def hardware(self) -> HardwareConfig:
        """Return the hardware settings that were chosen for the run."""
        return self.choice.hardware

    @cached_property
    def setup(self) -> EpisodeSetup:
        """Return the task, module kinds and training settings that all episodes share."""
        return _setup(self.config, self.task, self.blueprints, self.mix)

    @property
    def host(self) -> HostSpec:
        """Return what a policy must know of the models: which modules can be added, and where."""
        setup, length = self.setup, self.config.episode_length
        blueprints, varies = tuple(self.blueprints), setup.hosts_vary
        rules, topologies = setup.settings.rules, self.task.topologies
        return HostSpec(
            setup.sites,
            blueprints,
            length,
            rules,
            varies,
            topologies,
            setup.starts_small,
            self.config.budget,
        )

    @property
    def features(self) -> Features:
        """Return the input features that a new policy network observes, including the user's."""
        return [*self.built_in_features, *users_features(self.config.features.chosen)]

    @property
    def built_in_features(self) -> list[str]:
        """Return the names of the policy's built-in input features under the run's settings."""
        priced = list(self.blueprints) if self.config.budget == "compute" else []
        return feature_names(self.config.use_telemetry, priced, self.config.starts_small)

    @property
    def summary(self) -> str:
        """Describe the run's data in one line."""
        varied = "; each group draws a host and a task of its own"
        return self.task.summary + (varied if self.mix else "")

    @property
    def why_no_sizing(self) -> str | None:
        """Return why every host trains whole although `start_small` is set, or else None."""
        setup = self.setup
        if self.config.start_small and not setup.starts_small:
            return "budget=batches gives a smaller model no more batches"
        if setup.starts_small and not (setup.hosts_vary or setup.ladder):
            return "the host has no smaller size"
        return None

    def policy(self, choice: PolicyChoice) -> PolicyFactory:
        """Return a factory for the chosen policy, set up for this run's models and settings."""
        if choice == "heuristic":
            choice = PolicyConfig("heuristic", heuristic=self.config.policy.heuristic)
        return resolve_policy(choice, self.host).factory


def check_scenario(config: TrainingConfig, hosts: int | None = None) -> None:
    """Raise `ConfigError` for mistakes in a run's settings that show without loading data.

    Reading data can mean a long download, which a misspelt setting should not cost.
    """
    check_hardware(config.hardware, _hosts_at_once(config, hosts))
    check_blueprint_settings(config.blueprints.kwargs)
    if config.vary_hosts and not config.task.host.is_built_in:
        raise ConfigError("vary_hosts draws built-in hosts, so it takes no host of your own.")
    if config.vary_hosts and config.task.dataset != _VARIED_TASK:
        raise ConfigError(
            "vary_hosts needs task=assorted. Only Esper 0.2.0 can resume a run that varied "
            "another task's hosts. To evaluate that run on one host, name a task with task=."
        )


def check_blueprint_settings(settings: Mapping[str, Mapping[str, Any]]) -> None:
    """Raise `ConfigError` for module settings (`blueprints.kwargs`) that no model could use."""
    by_topology = list(map(BlueprintRegistry.blueprints, TOPOLOGIES))
    for name, kwargs in settings.items():
        versions = {own[name] for own in by_topology if name in own}
        if len(versions) < 2:  # or else only the host can say which of them is meant
            configured(dict(ChainMap(*by_topology)), {name: kwargs})


def load_scenario(
    config: TrainingConfig, hosts: int | None = None, earlier: RanOn | None = None
) -> Scenario:
    """Return a `Scenario`: a run's checked settings, its loaded data and its chosen hardware.

    By default that is a round's hosts. `earlier` is the hardware that a resumed run began on.
    """
    check_scenario(config, hosts)
    task = load_task(config.task)
    check_memory(task, config.hardware, workload_of(config, hosts))
    return scenario_on(task, config, hosts, earlier)


def scenario_on(
    task: Task, config: TrainingConfig, hosts: int | None = None, earlier: RanOn | None = None
) -> Scenario:
    """Return a run's settings, data and chosen hardware as a `Scenario`, given a loaded task."""
    mix = mix_of(task) if config.vary_hosts else None
    setup = _setup(config, task, _offered(config, blueprints_of(task.topologies)), mix)
    configured(setup.blueprints, config.blueprints.kwargs)  # to refuse a mistake at once
    if not setup.sites:
        raise ConfigError(f"slots must name one of {', '.join(task.sites)} for this host.")
    if config.task.class_counts and (mix or not isinstance(task, ImageTask)):
        raise ConfigError(
            "task.class_counts needs a task of images. Set it to null, or name the whole task, "
            "as in task=table."
        )
    if isinstance(task, RecordedTask):
        task.check_settings(config)
    choice = choose(setup, config.hardware, _hosts_at_once(config, hosts), earlier)
    return Scenario(config, with_kernels(task, choice.fused), setup.blueprints, choice, mix)


def _offered(config: TrainingConfig, known: Mapping[str, Blueprint]) -> dict[str, Blueprint]:
    names = config.offered_blueprints or known
    if unknown := [name for name in names if name not in known]:
        raise not_registered("A name in offered_blueprints", unknown[0], list(known))
    return {name: each for name, each in known.items() if name in names}


def _hosts_at_once(config: TrainingConfig, hosts: int | None) -> int:
    return hosts or config.envs * (2 if config.dual_ab else 1)


def _setup(
    config: TrainingConfig, task: Task, blueprints: Mapping[str, Blueprint], mix: Mix | None
) -> EpisodeSetup:
    hardware = config.hardware
    settings = EpisodeSettings(
        config.episode_length,
        rules_of(config),
        config.gradient_telemetry_stride,
        amp=hardware.amp_dtype if hardware.amp else None,
        compile=hardware.compile,
        deterministic=hardware.deterministic,
        budget=config.budget,
    )
    budgets = (min(given), max(given)) if (given := config.budget_range) else None
    return EpisodeSetup(
        task,
        blueprints,
        settings,
        tuple(config.slots),
        mix,
        budgets,
        starts_small=config.starts_small,
    )

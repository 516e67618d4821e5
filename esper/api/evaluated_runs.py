"""Chooses the runs to evaluate, and works out which can share their hosts and baselines."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from esper.config import TrainingConfig
from esper.errors import ConfigError
from esper.evaluation.baselines import Traces
from esper.runs.folder import holds_run, read_result
from esper.runs.state import state_of
from esper.runs.sweep_plan import run_folders

# Settings that affect only how a policy is trained.
_OF_LEARNING = (
    *("seed", "rounds", "envs", "group_size", "share_seed_weights", "memory_size"),
    *("ppo", "ppo_epochs", "entropy_anneal_rounds", "rewards", "policy", "learner"),
    *("features", "use_telemetry", "telemetry", "trainer", "callbacks", "logger"),
    "required_plugins",
)
# Settings that affect only how a host grows, and so not the baselines that never grow.
_OF_GROWING = ("slots", "max_seeds", "advance", "gates", "blueprints", "unseen_rate")
_UNGROWN = ("never", "plain")


def runs_to_evaluate(paths: Sequence[Path], say: Callable[[str], None]) -> dict[str, Path]:
    """Return the folders of the runs to evaluate, by name.

    From a folder of several runs, it takes those that have finished and have a learned policy.
    """
    found = []
    for path in paths:
        inside = [each for each in run_folders(path) if each != path]
        if not inside or (holds_run(path) and not read_result(path)[0].dual_ab):
            if not _has_policy(read_result(path)[0]):
                raise ConfigError(
                    f"{path} has no policy to judge. Name a run with policy=lstm or slotwise."
                )
            found.append(path)
            continue
        for run_dir, state in ((each, state_of(each)) for each in inside):
            if not (state.config and state.is_finished):
                say(f"Leaving out {run_dir}, which has not finished.")
            elif not _has_policy(state.config):
                say(f"Leaving out {run_dir}, which has policy={state.config.policy.name}.")
            elif not state.config.dual_ab:  # its arms are among the others
                found.append(run_dir)
    if not found:
        raise ConfigError(
            "There is no finished run to judge. Name a run with policy=lstm or slotwise."
        )
    common = os.path.commonpath([each.parent for each in found])
    return {each.relative_to(common).as_posix(): each for each in found}


def on_the_same_hosts(configs: Mapping[str, TrainingConfig]) -> list[list[str]]:
    """Group the runs' names into sets whose gains can be compared host by host."""
    sets = defaultdict(list)
    for name, config in configs.items():
        sets[_without(config, (*_OF_LEARNING, *_OF_GROWING))].append(name)
    return list(sets.values())


class BaselineCache:
    """Caches the baselines' episodes on one set of hosts, so that none is played twice."""

    def __init__(self) -> None:
        self._ungrown: Traces = {}
        self._by_rules: dict[str, Traces] = defaultdict(dict)

    @contextmanager
    def of(self, config: TrainingConfig) -> Iterator[Traces]:
        """Yield the baselines' episodes that a run can reuse, and keep those that it adds."""
        baselines = self._by_rules[f"{_without(config, _OF_LEARNING)} {config.policy.heuristic}"]
        baselines |= self._ungrown
        yield baselines
        self._ungrown = {name: baselines[name] for name in _UNGROWN if name in baselines}


def _has_policy(config: TrainingConfig) -> bool:
    return config.policy.kind.rewarded or config.policy.is_users


def _without(config: TrainingConfig, keys: Sequence[str]) -> str:
    return json.dumps({k: v for k, v in asdict(config).items() if k not in keys})

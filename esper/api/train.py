"""Defines `esper.train` and `esper.resume`, which train a policy that grows models."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from esper.config import POLICY_KINDS, CallbacksConfig, TrainingConfig, overlay
from esper.config.registry import CALLBACKS, LEARNERS, POLICIES, trusted
from esper.config.training import check_plugins
from esper.errors import ConfigError, EsperError, users_code
from esper.files import fresh_folder_name, full_path, read_yaml, write_json
from esper.leyline.events import RanOn, RoundRecord, final_gain
from esper.nissa.callbacks import Callback, Callbacks
from esper.nissa.console import Terminal
from esper.nissa.duel import judge_duel
from esper.nissa.event_log import EventLog
from esper.nissa.loggers import Logger
from esper.nissa.tensorboard import TensorBoardSink
from esper.runs.folder import (
    CONFIG_FILE,
    DUEL_FILE,
    FAILURE_FILE,
    check_free,
    holds_run,
    locked,
    read_result,
    read_whole_result,
    record_failure,
    resume_command,
    write_result,
)
from esper.runs.provenance import command_line, naming_code, write_provenance
from esper.runs.sweep_plan import holds_sweep
from esper.simic.learners import make_learner
from esper.simic.provenance import keep_recipe, plugins_to_require, provenance_of, with_kept_recipe
from esper.simic.rewards import check_reward
from esper.simic.scenario import load_scenario
from esper.simic.trainer import Trainer, load_checkpoint
from esper.simic.vectorized import arms_of, train_ppo_vectorized
from esper.tamiyo.policy_file import read_policy
from esper.tamiyo.users import users_features
from esper.workers.placement import place


@dataclass(frozen=True)
class TrainingResult:
    """Reports the output folder and per-iteration history of a finished policy training run.

    Attributes:
        run_dir: The run's folder.
        history: A record of each round. With `dual_ab`, the first arm's.
        arms: With `dual_ab`, each arm's result, by name.
    """

    run_dir: Path
    history: list[RoundRecord]
    arms: dict[str, "TrainingResult"] = field(default_factory=dict)

    @property
    def gain(self) -> float:
        """Return the mean gain over no-growth baselines in the last (up to 10) PPO iterations."""
        return final_gain(self.history)


def train(
    config: TrainingConfig,
    *,
    run_dir: str | os.PathLike[str] | None = None,
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
) -> TrainingResult:
    """Train a policy that decides how to grow models, and return the run's folder and history.

    Args:
        config: The run's settings.
        run_dir: Where its files go; by default a new folder under `outputs/`.
        callbacks: Functions that are called with each event, and may raise `StopRun`.
        quiet: Print nothing.

    Returns:
        The run's folder and history.
    """
    config = TrainingConfig.from_dict(config.to_dict())  # fields may have been set since its check
    folder = full_path(run_dir or f"outputs/{fresh_folder_name()}")
    _check_settings(config, callbacks)
    _check_starting_policy(config)
    _check_folder(folder)
    trainers = _plan(config, folder, callbacks, {})
    with locked(folder):
        for each in (folder, *(trainer.folder for trainer in trainers.values())):
            check_free(each)
        return _execute(config, folder, trainers, Terminal(quiet))


def resume(
    run_dir: str | os.PathLike[str],
    *,
    rounds: int | None = None,
    hardware: str | Mapping[str, Any] | None = None,
    host_target: str | None = None,
    trust: Sequence[str] = (),
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
) -> TrainingResult:
    """Continue a policy training run from its last checkpoint.

    Args:
        run_dir: The run's folder.
        rounds: How many it should have in all; by default, as many as were planned. A run that
            a callback stopped goes on only if this is given.
        hardware: A group's name, or `hardware.` settings to change.
        host_target: The run's `task.host._target_`, as another way to trust it.
        trust: The `_target_`s outside Esper that the run names. No other is imported.
        callbacks: As for `train`. A run does not save those.
        quiet: Print nothing.

    Returns:
        The run's folder and its whole history.
    """
    folder, terminal = full_path(run_dir), Terminal(quiet)
    if holds_sweep(folder):
        raise ConfigError(
            f"{folder} is a sweep. Name a job in it, or run: {resume_command(folder)}"
        )
    saved, _, earlier = read_whole_result(folder)
    saved.check_trusted(trusted(trust, host_target))
    changes = {
        "rounds": saved.rounds if rounds is None else rounds,
        "hardware": hardware or {},
    }
    config = TrainingConfig.from_dict(overlay(saved.to_dict(), changes))
    _check_settings(config, callbacks)
    with locked(folder):
        states = _checkpoints(config, folder, terminal)
        if len(states) < (2 if config.dual_ab else 1):
            _check_starting_policy(config)
        trainers = _plan(config, folder, callbacks, states, earlier)
        if rounds is not None:
            for trainer in trainers.values():
                trainer.callbacks.stop_reason = None
        return _execute(config, folder, trainers, terminal)


def _check_settings(config: TrainingConfig, callbacks: Sequence[Callback]) -> None:
    """Raise an error early if a configured plugin is unknown, unimportable or misconfigured.

    Most parts can only be built once the data has been read, which may mean a long download.
    """
    if config.policy.warm_start == "plans":
        raise ConfigError(
            "policy.warm_start=plans was last in Esper 0.2.0, so only that version can resume a "
            "run that has it. A new run can take the run's policy, with policy.init_from."
        )
    check_plugins(config)
    check_reward(config.rewards)
    users_features(config.features.chosen)
    Callbacks(CallbacksConfig(), callbacks)
    for name, kwargs in config.callbacks.chosen.items():
        CALLBACKS.configured(name, kwargs)
    if not config.learner.is_built_in:
        LEARNERS.configured(config.learner.name, config.learner.kwargs, ["ppo"])
    if config.policy.is_users:
        POLICIES.configured(config.policy.name, config.policy.kwargs, POLICY_KINDS)
    for part in config.parts:
        part.builder()


def _check_starting_policy(config: TrainingConfig) -> None:
    """Raise an error early if a run that has finished no round cannot start its policy."""
    if config.policy.warm_start == "heuristic":
        raise ConfigError(
            "policy.warm_start=heuristic was last in Esper 0.2.0. Leave it out of a new run, "
            "which can start from a race (ppo.race_episodes=72) or with policy.init_from."
        )
    if config.policy.recipe:
        read_yaml(Path(config.policy.recipe))
    if source := config.policy.init_from:
        read_policy(Path(source), [str(config.policy.network._target_)])


def _check_folder(folder: Path) -> None:
    """Raise an error if the output folder cannot be written to, or is already taken by a run."""
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise EsperError(
            f"Cannot use {folder}: {nearest} is no folder that can be written to. "
            "Choose another folder."
        )
    with locked(folder) if holds_run(folder) else nullcontext():  # that run may still be going
        check_free(folder)


def _checkpoints(
    config: TrainingConfig, folder: Path, terminal: Terminal
) -> dict[str, dict[str, Any]]:
    """Load a run's last checkpoint (one per side of an A/B test), or raise if it cannot resume."""
    states = {}
    for name in config.dual_ab.split("-vs-") if config.dual_ab else [""]:
        if state := load_checkpoint(folder / name, terminal.warn):
            states[name] = state
        elif holds_run(folder / name) and read_result(folder / name)[1]:
            raise ConfigError(
                f"{folder / name} has no checkpoint left. Restore one, or start anew."
            )
    done = max((len(state["history"]) for state in states.values()), default=0)
    if config.rounds < done:
        raise ConfigError(f"rounds must be at least {done}, which {folder} has already run.")
    return states


def _plan(
    config: TrainingConfig,
    folder: Path,
    callbacks: Sequence[Callback],
    states: Mapping[str, dict[str, Any]],
    earlier: RanOn | None = None,
) -> dict[str, Trainer]:
    """Build a run's policy trainer, or one per side of an A/B test, restoring any checkpoints."""
    scenario, trainers = load_scenario(config, earlier=earlier), {}
    config.required_plugins = plugins_to_require(scenario)
    if config.dual_ab:
        arms = arms_of(config, scenario.hardware)
    else:
        arms = {"": (config, place(scenario.hardware, config.envs))}
    for name, (arm, placement) in arms.items():
        state = states.get(name)
        own = replace(scenario, config=arm)
        as_begun = replace(own, config=with_kept_recipe(arm, folder)) if state else own
        learner = make_learner(as_begun, fresh=state is None)
        with users_code(f"{config.trainer} cannot be built"):
            trainers[name] = config.trainer.builder()(own, learner, placement, folder / name)
        if not isinstance(trainers[name], Trainer):
            raise ConfigError(f"{config.trainer} must be a subclass of esper.Trainer.")
        trainers[name].callbacks.add(callbacks)
        if state:
            trainers[name].load_state_dict(state)
    return trainers


def _execute(
    config: TrainingConfig, folder: Path, trainers: dict[str, Trainer], terminal: Terminal
) -> TrainingResult:
    ran_on = next(iter(trainers.values())).scenario.choice.ran_on
    origins = {  # before anything is written, since they may refuse a resume
        name: provenance_of(trainer.scenario, trainer.folder, len(trainer.history), terminal.warn)
        for name, trainer in trainers.items()
    }
    with ExitStack() as stack:
        for name, trainer in trainers.items():
            if name:
                stack.enter_context(locked(trainer.folder))
            if provenance := origins[name]:
                write_provenance(trainer.folder, provenance)
            keep_recipe(trainer.config, trainer.folder, len(trainer.history), terminal.warn)
            _write_plan(trainer.folder, trainer.config, trainer.history, ran_on)
        if config.dual_ab:
            _write_plan(folder, config, [], ran_on)
        stack.enter_context(_explaining_stops(folder, trainers, terminal))
        stack.enter_context(closing(terminal))
        for name, trainer in trainers.items():
            for sink in (EventLog(trainer.folder), TensorBoardSink(trainer.folder)):
                trainer.sinks.append(stack.enter_context(closing(sink)))
            trainer.sinks.append(terminal.sink(name))
            if config.logger:
                logger = Logger(config.logger, terminal.warn)
                trainer.sinks.append(stack.enter_context(closing(logger)))
        train_ppo_vectorized(*trainers.values())

    results = {
        name: TrainingResult(trainer.folder, trainer.history) for name, trainer in trainers.items()
    }
    if config.dual_ab:
        duel = judge_duel({name: trainer.history for name, trainer in trainers.items()})
        write_json(folder / DUEL_FILE, duel)
        terminal.say(f"\n{duel['verdict']}")
    terminal.point_to(folder)
    first = next(iter(results.values()))
    return TrainingResult(folder, first.history, results) if config.dual_ab else first


def _write_plan(
    folder: Path, config: TrainingConfig, history: list[RoundRecord], ran_on: RanOn
) -> None:
    write_result(folder, config, history, ran_on)
    write_json(folder / CONFIG_FILE, config.to_dict())
    (folder / FAILURE_FILE).unlink(missing_ok=True)


@contextmanager
def _explaining_stops(
    folder: Path, trainers: dict[str, Trainer], terminal: Terminal
) -> Iterator[None]:
    again = resume_command(folder, naming_code(command_line()))
    try:
        yield
    except KeyboardInterrupt:
        terminal.say(f"Stopped. To go on from the last finished round:\n  {again}")
        raise
    except Exception as error:
        for each in {folder, *(trainer.folder for trainer in trainers.values())}:
            record_failure(each, error)
        if not isinstance(error, ConfigError):
            terminal.say(f"Once the fault is mended, go on with:\n  {again}")
        raise

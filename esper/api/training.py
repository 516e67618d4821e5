"""`esper.train` and `esper.resume`."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from esper.config import TrainingConfig
from esper.errors import ConfigError
from esper.files import fresh_folder_name, full_path, write_json
from esper.leyline.events import RoundRecord, final_gain
from esper.nissa.console import Terminal
from esper.nissa.duel import judge_duel
from esper.nissa.event_log import EventLog
from esper.nissa.tensorboard import TensorBoardSink
from esper.presets import overlay
from esper.run_folder import (
    CONFIG_FILE,
    DUEL_FILE,
    FAILURE_FILE,
    check_free,
    check_host_is_named,
    holds_run,
    locked,
    read_result,
    record_failure,
    resume_command,
    write_result,
)
from esper.simic.checkpoints import load_checkpoint
from esper.simic.dual import arms_of
from esper.simic.hardware import place
from esper.simic.learners import make_learner
from esper.simic.rewards import check_reward
from esper.simic.run import Run
from esper.simic.vectorized import train_ppo_vectorized
from esper.simic.world import load_world


@dataclass(frozen=True)
class TrainingResult:
    run_dir: Path
    history: list[RoundRecord]  # with dual_ab, the first arm's
    arms: dict[str, "TrainingResult"] = field(default_factory=dict)  # with dual_ab only

    @property
    def gain(self) -> float:
        """The mean validation gain of the last 10 rounds, or of a short run's second half."""
        return final_gain(self.history)


def train(
    config: TrainingConfig, *, run_dir: str | os.PathLike[str] | None = None, quiet: bool = False
) -> TrainingResult:
    """Run `config`, and write its files to `run_dir`, by default a new folder under `outputs/`."""
    config = TrainingConfig.from_dict(config.to_dict())  # fields may have been set since its check
    folder = full_path(run_dir or f"outputs/{fresh_folder_name()}")
    runs = _plan(config, folder)
    with locked(folder):
        for each in (folder, *(run.folder for run in runs.values())):
            check_free(each)
        return _execute(config, folder, runs, Terminal(quiet))


def resume(
    run_dir: str | os.PathLike[str],
    *,
    rounds: int | None = None,
    hardware: str | Mapping[str, Any] | None = None,
    host_target: str | None = None,
    quiet: bool = False,
) -> TrainingResult:
    """Go on from the run's last checkpoint. `hardware` is a group's name, or settings to change.

    A run with `task.host._target_` needs that name again, as `host_target`.
    """
    folder, terminal = full_path(run_dir), Terminal(quiet)
    saved = read_result(folder)[0]
    check_host_is_named(saved, host_target, "host_target=")
    changes = {
        "n_episodes": saved.n_episodes if rounds is None else rounds,
        "hardware": hardware or {},
    }
    config = TrainingConfig.from_dict(overlay(saved.to_dict(), changes))
    with locked(folder):
        runs = _plan(config, folder, partial(load_checkpoint, warn=terminal.warn))
        done = max(len(run.history) for run in runs.values())
        for run in runs.values():
            if not run.history and holds_run(run.folder) and read_result(run.folder)[1]:
                raise ConfigError(
                    f"{run.folder} has no checkpoint left. Restore one, or start anew."
                )
        if config.n_episodes < done:
            raise ConfigError(f"rounds must be at least {done}, which {folder} has already run.")
        return _execute(config, folder, runs, terminal)


def _plan(
    config: TrainingConfig,
    folder: Path,
    restore: Callable[[Path], dict[str, Any] | None] = lambda _: None,
) -> dict[str, Run]:
    """The runs by name: one named "", or the two arms of `dual_ab`. Nothing is written yet."""
    arms = (
        arms_of(config) if config.dual_ab else {"": (config, place(config.hardware, config.n_envs))}
    )
    check_reward(config.rewards)
    world, runs = load_world(config), {}
    for name, (arm, placement) in arms.items():
        state = restore(folder / name)
        own = replace(world, config=arm)
        runs[name] = Run(own, make_learner(own, fresh=state is None), placement, folder / name)
        if state:
            runs[name].load_state_dict(state)
    return runs


def _execute(
    config: TrainingConfig, folder: Path, runs: dict[str, Run], terminal: Terminal
) -> TrainingResult:
    with ExitStack() as stack:
        for name, run in runs.items():
            if name:
                stack.enter_context(locked(run.folder))
            _write_plan(run.folder, run.config, run.history)
        if config.dual_ab:
            _write_plan(folder, config, [])
        stack.enter_context(_explaining_stops(folder, runs, terminal))
        stack.enter_context(closing(terminal))
        for name, run in runs.items():
            for sink in (EventLog(run.folder), TensorBoardSink(run.folder)):
                run.sinks.append(stack.enter_context(closing(sink)))
            run.sinks.append(terminal.sink(name))
        train_ppo_vectorized(*runs.values())

    results = {name: TrainingResult(run.folder, run.history) for name, run in runs.items()}
    if config.dual_ab:
        duel = judge_duel({name: run.history for name, run in runs.items()})
        write_json(folder / DUEL_FILE, duel)
        terminal.say(f"\n{duel['verdict']}")
    terminal.point_to(folder)
    first = next(iter(results.values()))
    return TrainingResult(folder, first.history, results) if config.dual_ab else first


def _write_plan(folder: Path, config: TrainingConfig, history: list[RoundRecord]) -> None:
    write_result(folder, config, history)
    write_json(folder / CONFIG_FILE, config.to_dict())
    (folder / FAILURE_FILE).unlink(missing_ok=True)


@contextmanager
def _explaining_stops(folder: Path, runs: dict[str, Run], terminal: Terminal) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        terminal.say(f"Stopped. To go on from the last finished round:\n  {resume_command(folder)}")
        raise
    except Exception as error:
        for each in {folder, *(run.folder for run in runs.values())}:
            record_failure(each, error)
        if not isinstance(error, ConfigError):
            terminal.say(f"Once the fault is mended, go on with:\n  {resume_command(folder)}")
        raise

"""This module has the trainer, which updates the policy each iteration and keeps checkpoints."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from esper.errors import ConfigError
from esper.files import cannot_write, write_atomically
from esper.leyline.events import (
    Event,
    Notice,
    Progress,
    RoundFinished,
    RoundRecord,
    RunFinished,
    RunStarted,
    Sink,
    final_gain,
)
from esper.leyline.traces import PairedEpisode, of_usual_measure, samples_trained
from esper.nissa.anomalies import AnomalyDetector
from esper.nissa.callbacks import Callbacks
from esper.runs.folder import (
    CHECKPOINT_FORMAT,
    RECIPE_FILE,
    STOPPED_FILE,
    checkpoint_paths,
    newest_checkpoint,
    write_result,
)
from esper.simic.learners import Learner
from esper.simic.rewards import reward_parts, summed
from esper.simic.rounds import RoundRunner
from esper.simic.scenario import Scenario
from esper.tamiyo.recipes import save_recipe
from esper.tensor_files import save_tensors
from esper.workers.placement import Placement
from esper.workers.pool import open_pool


class Trainer:
    """The trainer updates, logs and checkpoints one policy after each round (PPO iteration).

    `trainer._target_` may name a subclass, which passes its positional arguments on, and takes
    `trainer.kwargs` by name.

    Attributes:
        config: The run's settings.
        folder: The run's folder.
        history: A record of each finished round.
    """

    def __init__(
        self, scenario: Scenario, learner: Learner, placement: Placement, folder: Path
    ) -> None:
        self.scenario, self.learner, self.placement = scenario, learner, placement
        self.config, self.folder = scenario.config, folder
        self.sinks: list[Sink] = []
        self.callbacks = Callbacks(self.config.callbacks)
        self.history: list[RoundRecord] = []
        self._detector = AnomalyDetector(self.config.telemetry)
        self._best_gain: float | None = None
        self._clock = 0.0

    def emit(self, event: Event) -> None:
        """Send an event to the run's logs and callbacks."""
        for sink in self.sinks:
            sink(event)
        if not isinstance(event, Progress):
            self.callbacks(event)

    def warn(self, message: str) -> None:
        """Send a warning to the run's logs and callbacks."""
        self.emit(Notice(message))

    @contextmanager
    def started(self) -> Iterator[RoundRunner]:
        """Start the workers, do any pretraining, and yield the runner that collects episodes."""
        setup, hardware = self.scenario.setup, self.scenario.hardware
        with open_pool(setup, hardware, self.placement, self.warn) as pool:
            settings, choice = asdict(self.config), self.scenario.choice
            lines = pool.placement.describe(), f"kernels: {choice.ran_on.kernels}", *choice.reasons
            where = "\n".join(filter(None, (*lines, self.learner.announcement())))
            (self.folder / STOPPED_FILE).unlink(missing_ok=True)
            self.emit(RunStarted(settings, self.folder, self.scenario.summary, where, self.history))
            if self.history:
                self.learner.save(self.folder)  # the file may be a round ahead of the checkpoint
            else:
                for caveat in self.learner.caveats(self.folder):
                    self.warn(caveat)
                self.learner.prepare(pool, self.folder, lambda text: self.emit(Progress(text)))
            self._clock = time.perf_counter()
            yield RoundRunner(self.config, pool)
        if (reason := self.callbacks.stop_reason) and len(self.history) < self.config.rounds:
            write_atomically(self.folder / STOPPED_FILE, f"{reason}\n".encode(errors="replace"))
            self.warn(f"A callback stopped the run after round {len(self.history)}: {reason}")
        if last_word := self.learner.finish(self.folder):
            self.warn(last_word)
        self.emit(RunFinished(self.history, self.folder))

    def finish_round(self, episodes: Sequence[PairedEpisode]) -> None:
        """Update the policy from one iteration's episodes, log the results, and checkpoint."""
        number = len(self.history) + 1
        rewards = [reward_parts(episode, self.config.rewards) for episode in episodes]
        debug = self._detector.level(number) == "DEBUG"
        counts_for_best = not self.learner.is_warming_up()
        update = self.learner.learn(episodes, [summed(parts) for parts in rewards], debug)
        started, self._clock = self._clock, time.perf_counter()
        self.history.append(_summarise(number, episodes, self._clock - started))
        self.emit(RoundFinished(self.history[-1], episodes, rewards, update.stats))
        for anomaly in self._detector.check(number, update):
            self.emit(anomaly)

        # A round counts once its checkpoint is written. A resume undoes what was written earlier.
        self.learner.save(self.folder)
        rate = self.scenario.setup.settings.rate_while_unseen
        actions, start = self.learner.recipe(episodes)
        save_recipe(actions, self.folder / RECIPE_FILE, rate, start)
        gain = final_gain(self.history)
        is_best = self._best_gain is None or gain > self._best_gain
        self._best_gain = gain if is_best and counts_for_best else self._best_gain
        save_checkpoint(self.folder, self.state_dict(), is_best)
        write_result(self.folder, self.config, self.history, self.scenario.choice.ran_on)

    def state_dict(self) -> dict[str, Any]:
        """Return the run's state for a checkpoint: its settings, history and learner."""
        return {
            "config": self.config.to_dict(),
            "history": [asdict(record) for record in self.history],
            "ran_on": asdict(self.scenario.choice.ran_on),
            "learner": self.learner.state_dict(),
            # Every random stream is derived from these two, so there is no generator to save.
            "random": {"seed": self.config.seed, "next_round": len(self.history) + 1},
            "anomalies": self._detector.state_dict(),
            "best_gain": self._best_gain,
            "stop_reason": self.callbacks.stop_reason,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the run from a checkpoint's content."""
        self.history = [RoundRecord(**entry) for entry in state["history"]]
        self.learner.load_state_dict(state["learner"])
        self._detector = replace(self._detector, **state["anomalies"])
        self._best_gain = state["best_gain"]
        self.callbacks.stop_reason = state.get("stop_reason")


def _summarise(number: int, episodes: Sequence[PairedEpisode], seconds: float) -> RoundRecord:
    twins = {episode.group: episode.twin for episode in episodes}
    traces = [episode.trace for episode in episodes]
    alike = of_usual_measure(traces)
    return RoundRecord(
        round=number,
        gain=fmean(episode.gain for episode in episodes),
        quality=fmean(trace.validation.quality for trace in alike),
        params=fmean(trace.params for trace in traces),
        train_samples=samples_trained([*twins.values(), *traces]),
        seconds=seconds,
        measure=alike[0].measure.value,
        train_flops=fmean(trace.train_flops for trace in traces),
        twin_flops=fmean(episode.twin.train_flops for episode in episodes),
    )


def save_checkpoint(run_dir: Path, state: dict[str, Any], is_best: bool) -> None:
    """Write the latest checkpoint, keeping the one before it and the best one."""
    latest, previous, best = checkpoint_paths(run_dir)
    try:
        latest.parent.mkdir(exist_ok=True)
        if latest.exists():
            latest.replace(previous)
    except OSError as error:
        raise cannot_write(latest, error) from None
    # Write the best first: once the latest exists, a resume will not play this round again.
    save_tensors({"format": CHECKPOINT_FORMAT, **state}, *[best] * is_best, latest)


def load_checkpoint(run_dir: Path, warn: Callable[[str], None]) -> dict[str, Any] | None:
    """Return the newest readable checkpoint's content, or None if the run has not saved one."""
    paths, found = [p for p in checkpoint_paths(run_dir) if p.exists()], newest_checkpoint(run_dir)
    if found is None:
        if paths:
            raise ConfigError(
                f"Every checkpoint in {paths[0].parent} is damaged. Restore one, or start anew."
            )
        return None
    path, state = found
    for broken in paths[: paths.index(path)]:
        warn(f"{broken} is damaged, so the run goes on from {path.name}.")
        broken.replace(broken.with_suffix(".damaged"))  # or it would replace a good one
    return state

"""One policy's run: what it carries from round to round, and what it does with each."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from esper.config import with_key_names
from esper.leyline.events import (
    Event,
    Notice,
    RoundFinished,
    RoundRecord,
    RunFinished,
    RunStarted,
    Sink,
    final_gain,
)
from esper.leyline.traces import PairedEpisode
from esper.nissa.anomalies import AnomalyDetector
from esper.run_folder import RECIPE_FILE, write_result
from esper.simic.checkpoints import save_checkpoint
from esper.simic.hardware import Placement
from esper.simic.learners import Learner
from esper.simic.rewards import reward_parts
from esper.simic.rounds import RoundRunner
from esper.simic.workers.pool import open_pool
from esper.simic.world import World
from esper.tamiyo.recipes import save_recipe


@dataclass
class Run:
    world: World
    learner: Learner
    placement: Placement
    folder: Path
    sinks: list[Sink] = field(default_factory=list)
    history: list[RoundRecord] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.config = self.world.config
        self._detector = AnomalyDetector(self.config.telemetry)
        self._best_gain: float | None = None
        self._clock = 0.0

    def emit(self, event: Event) -> None:
        for sink in self.sinks:
            sink(event)

    def warn(self, message: str) -> None:
        self.emit(Notice(message))

    @contextmanager
    def started(self) -> Iterator[RoundRunner]:
        with open_pool(self.world, self.placement, self.warn) as pool:
            settings, where = with_key_names(self.config), pool.placement.describe()
            self.emit(RunStarted(settings, self.folder, self.world.summary, where, self.history))
            if self.history:
                self.learner.save(self.folder)  # the file may be a round ahead of the checkpoint
            else:
                self.learner.prepare(pool)
            self._clock = time.perf_counter()
            yield RoundRunner(self.config, pool)
        self.emit(RunFinished(self.history, self.folder))

    def finish_round(self, episodes: Sequence[PairedEpisode]) -> None:
        number = len(self.history) + 1
        update = self.learner.learn(episodes, debug=self._detector.level(number) == "DEBUG")
        started, self._clock = self._clock, time.perf_counter()
        self.history.append(_summarise(number, episodes, self._clock - started))
        rewards = [reward_parts(episode, self.config.rewards) for episode in episodes]
        self.emit(RoundFinished(self.history[-1], episodes, rewards, update.stats))
        for anomaly in self._detector.check(number, update):
            self.emit(anomaly)

        # The checkpoint is what makes a round count. A resume undoes whatever came before it.
        self.learner.save(self.folder)
        save_recipe(self.learner.recipe(episodes), self.folder / RECIPE_FILE)
        gain = final_gain(self.history)
        is_best = self._best_gain is None or gain > self._best_gain
        self._best_gain = gain if is_best else self._best_gain
        save_checkpoint(self.folder, self.state_dict(), is_best)
        write_result(self.folder, self.config, self.history)

    def state_dict(self) -> dict[str, Any]:
        return {
            "config": self.config.to_dict(),
            "history": [asdict(record) for record in self.history],
            "learner": self.learner.state_dict(),
            # Every random stream is derived from these two, so there is no generator to save.
            "random": {"seed": self.config.seed, "next_round": len(self.history) + 1},
            "anomalies": self._detector.state_dict(),
            "best_gain": self._best_gain,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history = [RoundRecord(**entry) for entry in state["history"]]
        self.learner.load_state_dict(state["learner"])
        self._detector = replace(self._detector, **state["anomalies"])
        self._best_gain = state["best_gain"]


def _summarise(number: int, episodes: Sequence[PairedEpisode], seconds: float) -> RoundRecord:
    twins = {episode.group: episode.twin for episode in episodes}
    traces = [episode.trace for episode in episodes]
    return RoundRecord(
        round=number,
        gain=fmean(episode.gain for episode in episodes),
        quality=fmean(trace.validation.quality for trace in traces),
        params=fmean(trace.params for trace in traces),
        train_samples=sum(trace.train_samples for trace in (*traces, *twins.values())),
        seconds=seconds,
        measure=traces[0].measure.value,
    )

"""The one training entry: rounds of paired episodes, each followed by an update."""

import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from esper.config import with_key_names
from esper.leyline.events import Notice, RoundFinished, RoundRecord, RunFinished, RunStarted, Sink
from esper.leyline.traces import PairedEpisode
from esper.simic.environment import World
from esper.simic.hardware import Placement
from esper.simic.learners import Learner
from esper.simic.rewards import episode_rewards
from esper.simic.rounds import RoundRunner
from esper.simic.run_folder import RECIPE_FILE, write_result
from esper.simic.workers.base import single_thread
from esper.simic.workers.pool import open_pool
from esper.tamiyo.recipes import recipe_of, save_recipe


def train_ppo_vectorized(
    world: World, learner: Learner, placement: Placement, run_dir: Path, emit: Sink
) -> list[RoundRecord]:
    config = world.config
    history: list[RoundRecord] = []
    with single_thread(), open_pool(world, placement, lambda text: emit(Notice(text))) as pool:
        runner = RoundRunner(config, pool)
        write_result(run_dir, config, history)
        emit(RunStarted(with_key_names(config), run_dir, pool.placement.describe()))
        learner.prepare(pool)
        clock = time.perf_counter()
        for number in range(1, config.n_episodes + 1):
            episodes = runner.run(number, learner.policies(number))
            rewards = [episode_rewards(episode, config.rewards) for episode in episodes]
            update = learner.learn(episodes, rewards)
            learner.save(run_dir)
            save_recipe(recipe_of(learner.showcase(episodes).trace), run_dir / RECIPE_FILE)

            started, clock = clock, time.perf_counter()
            history.append(summarise(number, episodes, clock - started))
            write_result(run_dir, config, history)
            emit(RoundFinished(history[-1], episodes, rewards, update))
    emit(RunFinished(history, run_dir))
    return history


def summarise(number: int, episodes: Sequence[PairedEpisode], seconds: float) -> RoundRecord:
    twins = {episode.group: episode.twin for episode in episodes}
    traces = [episode.trace for episode in episodes]
    return RoundRecord(
        round=number,
        gain=fmean(episode.gain for episode in episodes),
        quality=fmean(trace.validation.quality for trace in traces),
        params=fmean(trace.params for trace in traces),
        train_samples=sum(trace.train_samples for trace in (*traces, *twins.values())),
        seconds=seconds,
    )

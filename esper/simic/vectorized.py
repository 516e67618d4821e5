"""The one training entry: rounds of paired episodes, each followed by an update."""

from contextlib import ExitStack

from esper.simic.run import Run
from esper.simic.workers.base import single_thread


def train_ppo_vectorized(*runs: Run) -> None:
    """Train to the last round. Several runs go round by round together, each on its own workers."""
    with single_thread(), ExitStack() as stack:
        runners = [stack.enter_context(run.started()) for run in runs]
        for number in range(1, runs[0].config.n_episodes + 1):
            playing = [
                (run, runner.start(number, run.learner.policies(number)))
                for run, runner in zip(runs, runners, strict=True)
                if len(run.history) < number
            ]
            for run, wait_for_episodes in playing:
                run.finish_round(wait_for_episodes())

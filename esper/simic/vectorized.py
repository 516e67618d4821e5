"""The one training entry: rounds of paired episodes, each followed by an update."""

from collections.abc import Sequence
from contextlib import ExitStack

from esper.seeding import single_thread
from esper.simic.trainer import Trainer


def train_ppo_vectorized(*trainers: Trainer) -> None:
    """Train to the last round. Several go round by round together, each on its own workers."""
    with single_thread(), ExitStack() as stack:
        runners = [stack.enter_context(trainer.started()) for trainer in trainers]
        for number in range(1, trainers[0].config.rounds + 1):
            if _stop_together(trainers, number - 1):
                break
            playing = [
                (trainer, runner.start(number, trainer.learner.policies(number)))
                for trainer, runner in zip(trainers, runners, strict=True)
                if len(trainer.history) < number
            ]
            for trainer, wait_for_episodes in playing:
                trainer.finish_round(wait_for_episodes())


def _stop_together(trainers: Sequence[Trainer], rounds_done: int) -> bool:
    """If a callback has stopped one, all stop, once they have finished the same round."""
    reason = next(filter(None, (each.callbacks.stop_reason for each in trainers)), None)
    if not (reason and rounds_done and all(len(each.history) == rounds_done for each in trainers)):
        return False
    for trainer in trainers:
        trainer.callbacks.stop_reason = reason
    return True

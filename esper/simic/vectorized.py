"""This module has the main training loop, for one policy or an A/B test of two rewards."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from esper.config import MODES, HardwareConfig, TrainingConfig
from esper.seeding import single_thread
from esper.simic.trainer import Trainer
from esper.workers.placement import Placement, place


def train_ppo_vectorized(*trainers: Trainer) -> None:
    """Train each trainer's policy, alternating parallel episodes and updates until the run ends.

    Several trainers advance round by round together, each on its own workers.
    """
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
    """Say whether to stop: a callback has asked to, and all trainers are at the same iteration."""
    reason = next(filter(None, (each.callbacks.stop_reason for each in trainers)), None)
    if not (reason and rounds_done and all(len(each.history) == rounds_done for each in trainers)):
        return False
    for trainer in trainers:
        trainer.callbacks.stop_reason = reason
    return True


def arms_of(
    config: TrainingConfig, hardware: HardwareConfig
) -> dict[str, tuple[TrainingConfig, Placement]]:
    """Return the config and half of the hardware for each arm of an A/B test of rewards.

    The arms differ only in their rewards, and meet the same hosts and batches.
    """
    assert config.dual_ab
    whole, arms = place(hardware, 2 * config.envs), {}
    for side, name in enumerate(config.dual_ab.split("-vs-")):
        rewards = (
            replace(config.rewards, mode=name)
            if name in MODES
            else replace(config.rewards, family=name)
        )
        if len(whole.devices) > 1:
            half = replace(whole, devices=whole.devices[side::2])
        else:
            half = replace(whole, workers=max(1, whole.workers // 2))
        together = len(whole.devices) * whole.workers > 1
        arm = replace(config, rewards=rewards, dual_ab=None)
        arms[name] = arm, replace(half, envs=config.envs, own_process=together)
    return arms

"""`dual_ab`: two runs that differ only in their rewards, on the same hosts and batches."""

from dataclasses import replace

from esper.config import MODES, HardwareConfig, TrainingConfig
from esper.workers.placement import Placement, place


def arms_of(
    config: TrainingConfig, hardware: HardwareConfig
) -> dict[str, tuple[TrainingConfig, Placement]]:
    """Each arm's config and its half of the hardware, by name."""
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

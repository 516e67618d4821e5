"""This module defines the stages that a seed (added module) passes through, and their order."""

from enum import IntEnum


class InvalidStateMachineError(RuntimeError):
    """This error reports an illegal action, stage change or state of an added module."""


class SeedStage(IntEnum):
    """A stage says how far a seed (added module) has come, from created to kept or removed.

    In order, the stages are DORMANT, GERMINATED, TRAINING, BLENDING, HOLDING, FOSSILIZED, PRUNED,
    EMBARGOED and RESETTING.
    """

    DORMANT = 0
    GERMINATED = 1
    TRAINING = 2
    BLENDING = 3
    HOLDING = 4
    FOSSILIZED = 5
    PRUNED = 6  # fading out; the module is freed when its alpha reaches 0
    EMBARGOED = 7
    RESETTING = 8

    @property
    def is_live(self) -> bool:
        """This tells whether an added module in this stage is neither permanent nor removed yet."""
        return SeedStage.GERMINATED <= self <= SeedStage.HOLDING

    @property
    def has_seed(self) -> bool:
        """This tells whether an added module exists in this stage, even one that is fading out."""
        return SeedStage.GERMINATED <= self <= SeedStage.PRUNED


TRANSITIONS: dict[SeedStage, tuple[SeedStage, ...]] = {
    SeedStage.DORMANT: (SeedStage.GERMINATED,),
    SeedStage.GERMINATED: (SeedStage.TRAINING, SeedStage.PRUNED),
    SeedStage.TRAINING: (SeedStage.BLENDING, SeedStage.PRUNED),
    SeedStage.BLENDING: (SeedStage.HOLDING, SeedStage.PRUNED),
    SeedStage.HOLDING: (SeedStage.FOSSILIZED, SeedStage.BLENDING, SeedStage.PRUNED),
    SeedStage.FOSSILIZED: (),
    SeedStage.PRUNED: (SeedStage.EMBARGOED,),
    SeedStage.EMBARGOED: (SeedStage.RESETTING,),
    SeedStage.RESETTING: (SeedStage.DORMANT,),
}

EMBARGO_STEPS = 5
MIN_PRUNE_AGE = 1

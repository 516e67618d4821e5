"""This module defines the stages of a seed's lifecycle, and the transitions between them."""

from enum import IntEnum


class InvalidStateMachineError(RuntimeError):
    """This error reports a transition or a state that the lifecycle does not allow."""


class SeedStage(IntEnum):
    """A stage says how far a slot's seed has come in its lifecycle.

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
        """This is true from GERMINATED to HOLDING, while the seed can still be pruned."""
        return SeedStage.GERMINATED <= self <= SeedStage.HOLDING

    @property
    def has_seed(self) -> bool:
        """This is true from GERMINATED to PRUNED, while the slot holds a module."""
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

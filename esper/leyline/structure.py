"""What a slot is within its model, and what a blueprint would be there."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Stretch:
    """What the features go through between two points of a model."""

    layers: int = 0  # convolutions and linear maps, on the longest way
    unskipped: int = 0  # on the shortest, which takes every skip connection
    norms: int = 0
    activations: int = 0
    reach: float = 0.0  # what it adds to the receptive field, in sides of the input
    pooled: float = 0.0  # log2 of how many values its pools and means make into one
    width: int = 0  # of its last layer


@dataclass(frozen=True, slots=True)
class Surroundings:
    topology: str = "cnn"
    positions: int = 1  # pixels or tokens
    compression: float = 1.0  # the values of an input, over those at the slot
    is_frozen: bool = False  # nothing before it learns
    is_bypassed: bool = False  # a skip connection passes it
    before: Stretch = Stretch()
    after: Stretch = Stretch()


@dataclass(frozen=True, slots=True)
class Candidate:
    """A seed that could be germinated in a slot."""

    params: int
    body: Stretch
    jolt: float  # how far it moves the features before it has learned, over their size

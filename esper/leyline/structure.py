"""These records describe where a slot sits in its model, and what a new seed there would be."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class PathSummary:
    """This counts the layers that features pass through between two points of a model."""

    layers: int = 0  # convolutions and linear maps, on the longest path
    unskipped: int = 0  # the same on the shortest path, which takes every skip connection
    norms: int = 0
    activations: int = 0
    reach: float = 0.0  # what it adds to the receptive field, as a share of the input's side
    pooled: float = 0.0  # log2 of the number of values that its pooling merges into one
    width: int = 0  # of its last layer


@dataclass(frozen=True, slots=True)
class Surroundings:
    """This describes the features at a slot, and the layers before and after it."""

    topology: str = "cnn"
    positions: int = 1  # pixels or tokens
    compression: float = 1.0  # the size of an input, divided by that of the features at the slot
    is_frozen: bool = False  # no layer before the slot is trained
    is_bypassed: bool = False  # a skip connection goes around the slot
    before: PathSummary = PathSummary()
    after: PathSummary = PathSummary()


@dataclass(frozen=True, slots=True)
class Candidate:
    """This describes a seed that could be germinated in a slot."""

    params: int
    body: PathSummary
    initial_change: float  # the relative change that the untrained seed makes to the features

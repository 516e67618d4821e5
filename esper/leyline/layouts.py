"""This module names the tensor layouts, such as BCHW, that decide which modules can be added."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """A layout says which axes of a layer's output are batch, channel, and space or time."""

    topology: str  # the family of blueprints that fit it
    axes: str  # B is the batch, C the channels, and any other letter an axis of positions
    causal: bool = False  # no position may see a later one

    @property
    def is_sequence(self) -> bool:
        """This tells whether the tensor is a sequence: one axis besides batch and channels."""
        return len(self.axes) == 3

    @property
    def order(self) -> tuple[int, ...]:
        """This is the permutation that puts the axes in the order that added modules expect."""
        return tuple(map(self.axes.index, TOPOLOGIES[self.topology]))


TOPOLOGIES = {"cnn": "BCHW", "transformer": "BTC", "mlp": "BC", "cnn1d": "BCL", "cnn3d": "BCDHW"}

LAYOUTS = {
    "features": Layout("mlp", "BC"),
    "1d": Layout("cnn1d", "BCL"),
    "1d_causal": Layout("cnn1d", "BCL", causal=True),
    "1d_last": Layout("cnn1d", "BLC"),
    "1d_last_causal": Layout("cnn1d", "BLC", causal=True),
    "2d": Layout("cnn", "BCHW"),
    "2d_last": Layout("cnn", "BHWC"),
    "3d": Layout("cnn3d", "BCDHW"),
    "3d_last": Layout("cnn3d", "BDHWC"),
    "tokens": Layout("transformer", "BTC"),
    "tokens_causal": Layout("transformer", "BTC", causal=True),
    "sequence_first": Layout("transformer", "TBC"),
    "sequence_first_causal": Layout("transformer", "TBC", causal=True),
}

"""Layouts: what each axis of a slot's features means, and so which blueprints fit there."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """`axes` has B for the batch, C for the channels, and other letters for the extent."""

    topology: str  # whose blueprints it takes
    axes: str
    causal: bool = False  # no position may see a later one

    @property
    def is_sequence(self) -> bool:
        return len(self.axes) == 3

    @property
    def order(self) -> tuple[int, ...]:
        """The permutation that gives the axes as its blueprints take them."""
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

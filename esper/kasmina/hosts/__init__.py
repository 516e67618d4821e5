"""This package has Esper's built-in CNN and transformer models, and the layers they are made of."""

from esper.kasmina.hosts.networks import (
    CNNHost,
    ConvBlock,
    SegmentedHost,
    TransformerBlock,
    TransformerHost,
)

__all__ = ["CNNHost", "ConvBlock", "SegmentedHost", "TransformerBlock", "TransformerHost"]

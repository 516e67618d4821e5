"""This package has the built-in CNN and transformer, and layers that added modules also use."""

from esper.kasmina.hosts.networks import (
    CNNHost,
    ConvBlock,
    SegmentedHost,
    TransformerBlock,
    TransformerHost,
)

__all__ = ["CNNHost", "ConvBlock", "SegmentedHost", "TransformerBlock", "TransformerHost"]

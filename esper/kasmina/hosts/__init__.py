"""This package has the built-in networks, and the layers that they share with the seeds."""

from esper.kasmina.hosts.networks import (
    CNNHost,
    ConvBlock,
    SegmentedHost,
    TransformerBlock,
    TransformerHost,
)

__all__ = ["CNNHost", "ConvBlock", "SegmentedHost", "TransformerBlock", "TransformerHost"]

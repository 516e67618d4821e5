"""Fused CPU kernels for the built-in CNNs and their seeds, with the batch in the vector lanes."""

from esper.kasmina.kernels.build import instruction_set
from esper.kasmina.kernels.library import why_unavailable

__all__ = ["instruction_set", "why_unavailable"]

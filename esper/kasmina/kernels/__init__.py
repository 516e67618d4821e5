"""This package has fused CPU kernels for the built-in CNNs and their seeds."""

from esper.kasmina.kernels.library import instruction_set, why_unavailable

__all__ = ["instruction_set", "why_unavailable"]

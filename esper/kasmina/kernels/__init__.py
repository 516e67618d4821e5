"""This package has fused CPU kernels that speed up the built-in CNNs and modules added to them."""

from esper.kasmina.kernels.library import instruction_set, why_unavailable

__all__ = ["instruction_set", "why_unavailable"]

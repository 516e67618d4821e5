"""This package has fused CPU kernels that speed up a CNN without changing its modules."""

from esper.kasmina.kernels.library import instruction_set, why_unavailable

__all__ = ["instruction_set", "why_unavailable"]

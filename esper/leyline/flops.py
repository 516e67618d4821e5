"""Compute, as people are told of it."""

SAME_WITHIN = 0.01


def in_flops(flops: float) -> str:
    units = (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6))
    prefix, size = next((unit for unit in units if flops >= unit[1]), ("k", 1e3))
    return f"{flops / size:.3g} {prefix}FLOP".replace("1e+03", "1000")


def extra_compute(factor: float | None) -> str:
    """What stands beside a gain that was made with more compute than the twin had."""
    return f" at {factor:.2f}× the compute" if factor and factor > 1 + SAME_WITHIN else ""

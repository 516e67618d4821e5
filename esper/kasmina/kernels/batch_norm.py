"""A batch norm as the last inputs of an operator."""

from torch import Tensor, int64, nn

from esper.kasmina.kernels.operators import checked, dense

BatchNorm = nn.modules.batchnorm._BatchNorm
# The shift, the scale, the running mean and variance, the count of batches, momentum and epsilon.
NormInputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None, float, float]
RUNNING = ("mean", "variance", "batches")


def norm_inputs(norm: BatchNorm) -> NormInputs:
    """With no count of batches, an operator uses the running statistics and leaves them be."""
    batches = norm.num_batches_tracked if norm.training else None
    assert norm.momentum is not None
    return (
        norm.bias,
        norm.weight,
        norm.running_mean,
        norm.running_var,
        batches,
        norm.momentum,
        norm.eps,
    )


def bias_inputs(bias: Tensor) -> NormInputs:
    """In place of a norm."""
    return bias, None, None, None, None, 0.0, 0.0


def checked_norm(
    channels: int,
    shift: Tensor,
    scale: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    batches: Tensor | None,
) -> list[Tensor | None]:
    if scale is None or mean is None or variance is None:
        return [dense(shift, channels), None, None, None, None]
    values = [dense(each, channels) for each in (shift, scale, mean, variance)]
    return [*values, None if batches is None else checked(batches, (), int64)]

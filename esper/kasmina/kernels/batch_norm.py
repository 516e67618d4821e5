"""A batch norm as the last inputs of an operator."""

from torch import Tensor, int64, nn

from esper.kasmina.kernels.operators import checked, dense

BatchNorm = nn.modules.batchnorm._BatchNorm
# The shift, the scale, the running mean and variance, the count of batches, momentum and epsilon.
NormInputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None, float, float]
RUNNING = ("mean", "variance", "batches")


def norm_inputs(norm: BatchNorm) -> NormInputs:
    """Return a batch norm's tensors and settings, as an operator's last inputs.

    In evaluation mode the count of batches is None, so the operator only reads the statistics.
    """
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
    """Return the inputs that make an operator add a bias in place of a batch norm."""
    return bias, None, None, None, None, 0.0, 0.0


def checked_norm(
    channels: int,
    shift: Tensor,
    scale: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    batches: Tensor | None,
) -> list[Tensor | None]:
    """Check the shapes of a batch norm's tensors, and return them contiguous."""
    if scale is None or mean is None or variance is None:
        return [dense(shift, channels), None, None, None, None]
    values = [dense(each, channels) for each in (shift, scale, mean, variance)]
    return [*values, None if batches is None else checked(batches, (), int64)]

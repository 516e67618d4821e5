"""Makes a batch in lanes, straight from the stored images."""

import torch
from torch import Tensor

from esper.kasmina.kernels.layout import new_in_lanes
from esper.kasmina.kernels.operators import checked, launch, operator

KERNELS = {torch.uint8: "gather_bytes", torch.float32: "gather_floats"}


@operator
def gather(
    pixels: Tensor, index: Tensor, offsets: Tensor, mirrored: Tensor, mean: float, std: float
) -> Tensor:
    """Pick, shift, mirror and normalise images. Edge pixels fill what a shift uncovers.

    `pixels` is (N, H, W, C), `index` and `mirrored` are (B,), and `offsets` is (B, 2).
    """
    (count, height, width, channels), batch = pixels.shape, index.size(0)
    shape = batch, channels, height, width
    images = new_in_lanes(index, shape)
    checked(index, (batch,), torch.int64)
    checked(offsets, (batch, 2), torch.int64)
    checked(mirrored, (batch,), torch.bool)
    given = [each.contiguous() for each in (pixels, index, offsets, mirrored)]
    launch(KERNELS[pixels.dtype], (*shape, count, mean, 1 / std), *given, images)
    return images

"""The 1,797 handwritten 8×8 digits that ship with scikit-learn."""

import torch

from esper.tasks.images.data import Images, hold_out

TEST_SIZE = 360


def load_digits() -> tuple[Images, Images]:
    """The training and the test images."""
    from sklearn import datasets  # slow to import, and only this data set needs it

    digits = datasets.load_digits()
    pixels = (torch.from_numpy(digits.images) * 15).to(torch.uint8)  # grey levels 0 to 16
    return hold_out(Images(pixels[..., None], torch.from_numpy(digits.target).long()), TEST_SIZE)

import pytest
import torch
from torchvision.transforms import functional as transforms

from esper import ConfigError
from esper.simic.scenario import load_scenario
from esper.tasks.batches import SharedBatchIterator
from esper.tasks.images.data import gather_augmented
from tests.support import tiny_config, tiny_scenario


def images_of_a_step(batches):
    return torch.cat([images for images, _ in next(batches)])


def test_augmentation_matches_torchvision():
    pixels = torch.randint(256, (5, 6, 7, 3), dtype=torch.uint8)
    index, offsets = torch.tensor([4, 0, 2]), torch.tensor([[-2, 1], [0, 0], [2, -1]])
    mirrored = torch.tensor([True, False, False])
    found = gather_augmented(pixels, index, offsets, mirrored)
    for image, source, (down, right), mirror in zip(found, index, offsets, mirrored, strict=True):
        padded = transforms.pad(pixels[source].permute(2, 0, 1), 2, padding_mode="edge")
        expected = transforms.crop(padded, 2 + down, 2 + right, 6, 7)
        assert torch.equal(image.permute(2, 0, 1), expected.flip(2) if mirror else expected)


def test_a_seed_fixes_the_batches_and_they_are_channels_last():
    task = tiny_scenario(task={"flip": True, "shift": 1}).task
    first, again, other = (images_of_a_step(task.steps(n)) for n in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert first.is_contiguous(memory_format=torch.channels_last)


def test_null_batches_per_step_is_one_epoch_without_repeats():
    task = tiny_scenario(task={"batches_per_step": None}).task
    images = images_of_a_step(task.steps(0))
    assert len(images) == len(images.unique(dim=0)) == len(task.train) // 32 * 32


def test_a_set_too_large_to_shuffle_is_drawn_from_all_over():
    steps = SharedBatchIterator(10**12, (4, 50), lambda index, _: index, rng_seed=0)
    drawn = torch.cat([next(steps), next(steps)])
    assert len(drawn.unique()) == 400 and drawn.min() < 10**11 and drawn.max() > 9 * 10**11


def test_the_digits_are_real_and_their_splits_share_no_image():
    task = tiny_scenario().task
    splits = (task.train, task.validation, task.test)
    assert [len(split) for split in splits] == [1077, 360, 360]
    assert len(torch.cat([split.pixels for split in splits]).unique(dim=0)) == 1797


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"val_size": 5000}, "task.val_size must be at most 1,435"),
        ({"host": {"channels": [4] * 4, "kernels": [1] * 4, "pools": [2] * 4}}, "task.host.pools"),
    ],
)
def test_a_task_that_does_not_fit_its_data_is_refused(task, message):
    with pytest.raises(ConfigError, match=message):
        load_scenario(tiny_config(task=task))

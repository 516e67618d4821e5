"""A stream of training batches repeats, resumes, and tells its loader each new epoch."""

import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
)

from esper.errors import ConfigError
from esper.tasks.loader_batches import Batches, BatchStream


class Augmented(Dataset):
    """An input holds the epoch and a draw from each global generator."""

    def __init__(self, size=10):
        self.size, self.epoch, self.reads = size, -1, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads += 1
        draws = [torch.rand(()).item(), np.random.randn(), random.random()]
        return torch.tensor([self.epoch, *draws], dtype=torch.float32), index


class Streamed(IterableDataset):
    """It shuffles with a generator that goes on from one pass to the next."""

    def __init__(self, size=10):
        self.size, self.rng = size, random.Random(0)

    def __iter__(self):
        return ((torch.rand(1), n) for n in self.rng.sample(range(self.size), self.size))


class OwnSampler(Streamed):
    def __iter__(self):
        return (index for _, index in super().__iter__())


def batches(loader):
    return Batches(loader, "train_loader", torch.device("cpu"), torch.ones_like)


def taken(stream, count):
    return [(x.tolist(), y.tolist()) for x, y in islice(stream, count)]


def own_generator():
    return torch.Generator().manual_seed(5)


def distributed(data):
    return DistributedSampler(data, num_replicas=1, rank=0)


LOADERS = {
    "shuffled": lambda data: DataLoader(data, 4, shuffle=True),
    "generator": lambda data: DataLoader(data, 4, shuffle=True, generator=own_generator()),
    "sampler's generator": lambda data: DataLoader(
        data, 4, sampler=RandomSampler(data, generator=own_generator())
    ),
    "distributed": lambda data: DataLoader(data, 4, sampler=distributed(data)),
    "nested": lambda data: DataLoader(
        ConcatDataset([data]), batch_sampler=BatchSampler(distributed(data), 4, False)
    ),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_each_epoch_is_new_and_a_second_stream_repeats_the_first(kind):
    source = batches(LOADERS[kind](Augmented()))
    first = taken(BatchStream(source, 1), 7)
    assert [x[0][0] for x, _ in first] == [0, 0, 0, 1, 1, 1, 2]
    assert [y for _, y in first[:3]] != [y for _, y in first[3:6]]
    draws = [value for x, _ in first for row in x for value in row[1:]]
    assert len(set(draws)) == len(draws)
    torch.rand(1), np.random.rand(), random.random()
    assert taken(BatchStream(source, 1), 7) == first != taken(BatchStream(source, 2), 7)


@pytest.mark.slow
def test_persistent_workers_hear_of_each_epoch():
    loader = DataLoader(Augmented(8), 4, num_workers=1, persistent_workers=True)
    assert [x[0][0] for x, _ in taken(BatchStream(batches(loader), 0), 5)] == [0, 0, 1, 1, 2]


def test_the_callers_generators_are_left_alone():
    def draws(count):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        np.random.randn()  # NumPy draws two, and keeps the second
        loader = LOADERS["generator"](Augmented())
        taken(BatchStream(batches(loader), 0), count)
        own = torch.rand((), generator=loader.generator)
        return own, torch.rand(()), np.random.randn(2).tolist(), random.random()

    assert draws(0) == draws(5)


@pytest.mark.parametrize("stop", [0, 2, 3, 7])
@pytest.mark.parametrize(
    "new_loader",
    [
        lambda: LOADERS["generator"](Augmented()),
        lambda: DataLoader(Augmented(), 4, sampler=OwnSampler()),
        lambda: DataLoader(Streamed(), 4),
        lambda: [(torch.zeros(2, 1), torch.tensor([n, n])) for n in range(3)],
    ],
)
def test_a_new_stream_goes_on_from_a_position(new_loader, stop):
    old, new = (BatchStream(batches(new_loader()), 3) for _ in range(2))
    taken(old, stop)
    new.seek(list(old.position))
    assert taken(new, 5) == taken(old, 5)
    assert new.position == old.position


def test_seeking_loads_no_earlier_epoch_and_refuses_a_shorter_loader():
    data = Augmented()
    source = batches(LOADERS["shuffled"](data))
    BatchStream(source, 0).seek((50, 1))
    assert data.reads == 4
    with pytest.raises(ConfigError, match="now has only 3"):
        BatchStream(source, 0).seek((0, 4))


@pytest.mark.parametrize(
    ("loader", "expected"),
    [
        (DataLoader(Augmented(9), 4), 2),
        (DataLoader(Augmented(10), 4), 3),
        (DataLoader(Augmented(9), 4, drop_last=True), 2),
        (DataLoader(Augmented(3), 1), 3),
        (DataLoader(Augmented(1), 4), 1),
        (list(DataLoader(Augmented(9), 4)), 2),
        (DataLoader(Streamed(9), 4), 2),
    ],
)
def test_the_count_is_that_of_the_streams_epoch(loader, expected):
    assert batches(loader).count(most=3) == expected
    stream = BatchStream(batches(loader), 0)
    taken(stream, expected + 1)
    assert stream.position == (1, 1)


def test_counting_gives_up_on_a_long_stream():
    assert batches(DataLoader(Streamed(16), 4)).count(most=3) is None


@pytest.mark.parametrize("once", [iter, lambda loader: (batch for batch in loader)])
def test_an_iterator_is_not_counted_and_says_when_it_runs_out(once):
    source = batches(once(DataLoader(Augmented(), 4)))
    assert source.count(most=None) is None
    stream = BatchStream(source, 0)
    assert len(taken(stream, 3)) == 3
    with pytest.raises(ConfigError, match=r"train_loader ran out.*can start again"):
        next(stream)

"""The zoo's six data sets, each in three splits of tensors."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import pandas as pd
import torch
import torch.nn.functional as F
from scipy.io import wavfile
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from esper.config import TaskConfig
from esper.files import data_folder
from esper.tasks.custom import Pairs
from esper.tasks.registry import load_task

VOCABULARY, CONTEXT = 320, 32


class Data(NamedTuple):
    train: Pairs
    validation: Pairs  # which `grow` is given
    choosing: Pairs  # more of the training data, on which the second set of models is scored
    test: Pairs
    classes: int
    batch_size: int = 32

    def train_loader(self, batch_size: int) -> DataLoader:
        """Return a loader that shuffles the training split, and gathers each batch at once."""
        rows = TensorDataset(self.train.inputs, self.train.targets)
        sampler = BatchSampler(RandomSampler(rows), batch_size, drop_last=True)
        return DataLoader(rows, batch_size=None, sampler=sampler)


def _images(dataset: str, held: int) -> Data:
    task = load_task(TaskConfig(dataset, val_size=held))
    train, kept, test = (
        Pairs(((each.pixels - task.mean) / task.std).permute(0, 3, 1, 2).contiguous(), each.labels)
        for each in (task.train, task.validation, task.test)
    )
    watched = min(held // 3, 300)
    return Data(train, kept[:watched], kept[watched:], test, len(task.classes))


def _table(name: str, label: str, tested: int) -> Data:
    """Its last rows are its published test split."""
    table = pd.read_csv(data_folder(None) / "tables" / f"{name}.csv")
    labels = torch.tensor(table.pop(label).astype("category").cat.codes.to_numpy()).long()
    rows = torch.tensor(table.to_numpy()).float()
    every = Pairs((rows - rows[:-tested].mean(0)) / rows[:-tested].std(0), labels)
    rest = every[torch.randperm(len(every) - tested, generator=torch.Generator().manual_seed(0))]
    held = len(rest) // 5
    return Data(rest[held:], rest[:300], rest[300:held], every[-tested:], len(labels.unique()), 64)


def _spectrogram(sound: Tensor) -> Tensor:
    """Of the first second: (32 bands, 63 frames)."""
    sound = F.pad(sound / 2**15, (0, 8000 - len(sound)))
    power = torch.stft(sound, 256, 128, window=torch.hann_window(256), return_complex=True).abs()
    bands = F.avg_pool1d(power.T.square(), 4).T
    return (bands / bands.max() + 1e-6).log10() / 2 + 2


def _spoken_digits() -> Data:
    def recordings(first: int, stop: int) -> Pairs:
        folder = data_folder(None) / "spoken-digits"
        paths = sorted(path for n in range(first, stop) for path in folder.glob(f"*_{n}.wav"))
        sounds = [_spectrogram(torch.tensor(wavfile.read(path)[1])) for path in paths]
        return Pairs(torch.stack(sounds), torch.tensor([int(path.name[0]) for path in paths]))

    return Data(recordings(18, 50), recordings(5, 10), recordings(10, 18), recordings(0, 5), 10)


def _stories() -> Data:
    task = load_task(TaskConfig("tinystories", vocab_size=VOCABULARY, context=CONTEXT))
    splits = task.train, task.validation[::8], task.validation[1::2], task.test
    windows = (each.gather(torch.arange(len(each))) for each in splits)
    return Data(*(Pairs(each[:, :-1].contiguous(), each[:, 1:]) for each in windows), VOCABULARY, 8)


LOADERS: dict[str, Callable[[], Data]] = {
    "cifar10": lambda: _images("cifar10", 5000),
    "digits": lambda: _images("digits", 450),
    "letter": lambda: _table("letter", "lettr", 4000),
    "satellite": lambda: _table("satellite", "classes", 2000),
    "spoken_digits": _spoken_digits,
    "tinystories": _stories,
}


@cache
def load(name: str) -> Data:
    return LOADERS[name]()

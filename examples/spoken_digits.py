"""Grow a `Conv1d` network on speech, and see whether that was worth its compute.

It reads spoken-digits/ in the folder $ESPER_DATA: the recordings of the Free Spoken Digit
Dataset (Jakobovski/free-spoken-digit-dataset on GitHub), named DIGIT_SPEAKER_INDEX.wav.
"""

import os
from pathlib import Path

import torch
import torch.nn.functional as F
from scipy.io import wavfile
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import esper


def spectrogram(path):
    """Of the first second: (32 bands, 63 frames)."""
    sound = torch.tensor(wavfile.read(path)[1]) / 2**15
    sound = F.pad(sound, (0, 8000 - len(sound)))
    power = torch.stft(sound, 256, 128, window=torch.hann_window(256), return_complex=True).abs()
    bands = F.avg_pool1d(power.T.square(), 4).T
    return (bands / bands.max() + 1e-6).log10() / 2 + 2


def dataset(indices):
    folder = Path(os.environ["ESPER_DATA"], "spoken-digits")
    paths = sorted(path for index in indices for path in folder.glob(f"*_{index}.wav"))
    digits = torch.tensor([int(path.name[0]) for path in paths])
    return TensorDataset(torch.stack([spectrogram(path) for path in paths]), digits)


def block(inputs, outputs):
    convolution = nn.Conv1d(inputs, outputs, 3, stride=2, padding=1)
    return nn.Sequential(convolution, nn.BatchNorm1d(outputs), nn.ReLU())


# Indices 0 to 4 are the set's test split, on which the verdict is made.
train_loader = DataLoader(dataset(range(12, 50)), 32, shuffle=True)
val_loader = [dataset(range(5, 12)).tensors]
test_loader = [dataset(range(5)).tensors]

torch.manual_seed(0)
head = nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, 10)
model = nn.Sequential(block(32, 16), block(16, 16), block(16, 16), *head)

# With compare=True, it ends by printing its verdict.
result = esper.grow(model, train_loader, val_loader, test_loader=test_loader, compare=True)

"""The table, models and training loop of version 0.2.0's stored files. They never change."""

import torch
import torch.nn.functional as F
from torch import nn

import esper
from tests.release.models import Transformer, cnn, images, tokens

# Each stored controller's policy: a file among the stored ones, or a name.
POLICIES = {
    "recipe": "growing-cnn.yaml",
    "lstm": "lstm/policy.pt",
    "slotwise": "slotwise/policy.pt",
    "pretrained": "pretrained",
}
EPISODE_LENGTH, STEPS_STORED = 12, 5


class Wrapper(nn.Module):
    """A model whose only child is named `host`, as the first part of a stored key is."""

    def __init__(self):
        super().__init__()
        self.host = cnn()

    def forward(self, pixels):
        return self.host(pixels)


GROWN = {"cnn": (cnn, images), "transformer": (Transformer, tokens), "wrapper": (Wrapper, images)}


def table_text():
    """Return a made-up CSV file with numbers, text, a missing value and three classes."""
    colours, kinds = ("red", "green", "blue"), ("small", "medium", "large")
    rows = [
        f"{n % 3 + n / 100},{n * 7 % 11 if n % 13 else ''},{colours[n // 2 % 3]},{kinds[n % 3]}"
        for n in range(90)
    ]
    return "\n".join(["length,weight,colour,kind", *rows, ""])


def table_mlp():
    """Build the host that `task=table task.host.width=4` gives that table."""
    blocks = [nn.Sequential(nn.Linear(n, 4), nn.BatchNorm1d(4), nn.ReLU()) for n in (6, 4, 4)]
    return nn.Sequential(*blocks, nn.Linear(4, 3))


class Loop:
    """A user's own training loop on the CNN, with a controller attached."""

    def __init__(self, policy):
        torch.manual_seed(0)
        self.model = cnn()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, momentum=0.9)
        self.controller = esper.attach(
            self.model, images()[0], policy=policy, episode_length=EPISODE_LENGTH, quiet=True
        )

    def loss(self):
        inputs, labels = images()
        return F.cross_entropy(self.model(inputs), labels)

    def start(self):
        self.controller.after_validation(self.loss)
        return self

    def run(self, steps):
        for _ in range(steps):
            for _ in range(2):
                self.model.train().zero_grad()
                (loss := self.loss()).backward()
                self.controller.after_batch(loss)
                self.optimizer.step()
            self.controller.after_validation(self.loss)
        return self

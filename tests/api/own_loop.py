"""A user's own training loop, with every part of it open to a test."""

import torch
import torch.nn.functional as F
from torch import nn

import esper
from esper.leyline.actions import BlendStyle
from tests.support import act, digit_loaders, germinate, write_recipe

IMAGES, LABELS = digit_loaders()[1].dataset.tensors


def stack():
    """A container runs and counts whatever it holds, at the top and at each slot."""
    blocks = [
        nn.Sequential(nn.Conv2d(inputs, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())
        for inputs in (1, 4, 4)
    ]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(256, 10))


def three_seeds(folder):
    """After 5 steps: a gated seed at 0.7, one that is on its way in, and one that is unseen."""
    gated = germinate("late", style=BlendStyle.GATED_GATE, alpha_target=0.7)
    ramping = germinate("mid", "attention", tempo=8, style=BlendStyle.LINEAR_MULTIPLY)
    actions = gated, ramping, *[act("WAIT")] * 3, germinate("early")
    return write_recipe(folder / "three.yaml", *actions)


class Loop:
    def __init__(self, model, policy, start=True, **options):
        self.model, self.scaler = (
            model,
            options.get("scaler") or torch.amp.GradScaler(enabled=False),
        )
        self.optimizer = torch.optim.SGD(model.parameters(), 0.02)
        options = {"episode_length": 12, "quiet": True} | options
        self.controller = esper.attach(model, IMAGES, policy=policy, **options)
        self.order = ("unscale", "seeds", "host")
        if start:
            self.validate()

    def loss(self):
        images = IMAGES.to(next(self.model.parameters()).dtype)
        return F.cross_entropy(self.model(images), LABELS)

    def validate(self):
        return self.controller.after_validation(self.loss)

    def batch(self):
        self.model.train().zero_grad()
        self.scaler.scale(loss := self.loss()).backward()
        parts = {
            "unscale": lambda: self.scaler.unscale_(self.optimizer),
            "clip": lambda: nn.utils.clip_grad_norm_(self.model.parameters(), 0.5),
            "seeds": lambda: self.controller.after_batch(loss),
            "host": lambda: self.scaler.step(self.optimizer),
        }
        for name in self.order:
            parts[name]()
        self.scaler.update()

    def run(self, steps):
        for _ in range(steps):
            self.batch()
            self.batch()
            self.validate()
        return self

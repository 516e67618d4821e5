"""What an episode's training cost, in floating-point operations of convolutions and products."""

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from esper.leyline.stages import SeedStage
from esper.leyline.traces import EpisodeTrace
from esper.simic.environment import World


class FlopCounter:
    def __init__(self, world: World) -> None:
        with torch.random.fork_rng(devices=[]):
            host = world.task.build_host()
            images, _ = next(world.task.scoring_batches(world.task.train[:2]))
            self._host = _per_example(host, images)
            self._seeds = {}
            for slot, site in host.sites.items():
                h = host.forward_to_segment(slot, images).detach().requires_grad_()
                for name, blueprint in world.blueprints.items():
                    self._seeds[slot, name] = _per_example(blueprint(site.width), h)

    def training(self, trace: EpisodeTrace) -> float:
        """Forward and backward, for the host and for every seed that ran, pruned ones too."""
        seeds = sum(
            self._seeds[report.slot, report.blueprint]
            for state in trace.states[1:]
            for report in state.reports.values()
            if report.blueprint and report.stage is not SeedStage.GERMINATED
        )
        return trace.train_samples * (self._host + seeds / len(trace.steps))


def _per_example(module: nn.Module, inputs: Tensor) -> float:
    with FlopCounterMode(display=False) as counter:
        module(inputs * 1).sum().backward()  # the counter cannot follow a leaf tensor
    return int(counter.get_total_flops()) / len(inputs)

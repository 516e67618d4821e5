"""What an episode's training cost, in floating-point operations of convolutions and products."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from esper.kasmina.calls import Inputs, call, features_of, prediction_of, with_batch_size
from esper.leyline.stages import SeedStage
from esper.leyline.traces import EpisodeTrace
from esper.simic.world import World

BATCH = 2


class FlopCounter:
    @torch.random.fork_rng(devices=[])
    def __init__(self, world: World) -> None:
        host, features = world.task.build_host(), {}
        for slot, site in world.sites.items():

            def keep(_module: nn.Module, _inputs: Any, output: Any, slot: str = slot) -> None:
                features[slot] = features_of(output).detach().clone().requires_grad_()

            host.get_submodule(site.submodule).register_forward_hook(keep)
        inputs, _ = next(iter(world.task.scoring("validation")))
        self._host = _per_example(host, with_batch_size(inputs, BATCH))
        self._seeds = {
            # Times 1, since the counter cannot follow a leaf tensor.
            (slot, name): _per_example(blueprint(site.width), features[slot] * 1)
            for slot, site in world.sites.items()
            for name, blueprint in world.blueprints.items()
        }

    def training(self, trace: EpisodeTrace) -> float:
        """Forward and backward, for the host and for every seed that ran, pruned ones too."""
        seeds = sum(
            self._seeds[report.slot, report.blueprint]
            for state in trace.states[1:]
            for report in state.reports.values()
            if report.blueprint and report.stage is not SeedStage.GERMINATED
        )
        return trace.train_samples * (self._host + seeds / len(trace.steps))


def _per_example(module: nn.Module, inputs: Inputs) -> float:
    # The counter does not know the fused attention of a CPU.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        total: Tensor = prediction_of(call(module, inputs)).sum()
        if total.requires_grad:
            total.backward()
    return int(counter.get_total_flops()) / BATCH

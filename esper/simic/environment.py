"""One fresh host on a task: a gardener for its seeds, a trainer for the host, and its rescue."""

from collections.abc import Iterable

import torch
from torch import Tensor

from esper.config import TrainingConfig
from esper.kasmina.hosts import SegmentedHost
from esper.kasmina.model import LifecycleRules, MorphogeneticModel, seeded
from esper.leyline.reports import Metrics
from esper.simic.gardener import Gardener
from esper.simic.seeding import Stream, derive
from esper.simic.world import EpisodeSpec, World
from esper.tasks.task import Batch
from esper.tolaria.precision import amp_dtype, compile_submodules
from esper.tolaria.rollback import Snapshot, is_healthy
from esper.tolaria.seeds import SeedTrainer
from esper.tolaria.trainer import HostTrainer
from esper.tolaria.validation import slots_to_ablate, tally, to_metrics


def lifecycle_rules(config: TrainingConfig, max_params: int | None = None) -> LifecycleRules:
    auto, strict = config.advance == "auto", config.gates == "strict"
    return LifecycleRules(config.max_seeds, auto, strict, max_params)


def build_model(
    world: World, spec: EpisodeSpec, max_params: int | None = None
) -> MorphogeneticModel:
    with seeded(derive(spec.host_seed, Stream.WEIGHTS)):
        host = world.task.build_host().to(world.task.device)
    if world.config.hardware.compile:
        if isinstance(host, SegmentedHost):
            compile_submodules(host, [f"blocks.{depth}" for depth in range(len(host.blocks))])
        else:
            compile_submodules(host, [site.submodule for site in world.sites.values()])
    seed = (
        {slot: derive(spec.host_seed, Stream.SEEDS, n) for n, slot in enumerate(world.sites)}
        if spec.shares_seed_weights
        else derive(spec.own_seed, Stream.SEEDS)
    )
    rules = lifecycle_rules(world.config, max_params)
    model = MorphogeneticModel(host, world.sites, world.blueprints, rules, seed)
    for germination in spec.pregrown:
        model.act(germination)
        model.slots[germination.slot].fossilize_at_once()
    return model


class Environment:
    """A step is `begin_step`, `trainer.train_batch` for each batch, `validate` and `end_step`.

    Only the first and the last wait for the device.
    """

    def __init__(self, world: World, spec: EpisodeSpec, max_params: int | None = None) -> None:
        config, task = world.config, world.task
        self.spec, self.task, self.model = spec, task, build_model(world, spec, max_params)
        dtype = amp_dtype(config.hardware, task.device)
        scaler = torch.amp.GradScaler(task.device.type, enabled=dtype is torch.float16)
        seeds = SeedTrainer(
            self.model, task.optimizers[1], config.gradient_telemetry_stride, scaler
        )
        policy = spec.policy(derive(spec.own_seed, Stream.POLICY))
        self.gardener = Gardener(seeds, policy, config.max_epochs)
        self.trainer = HostTrainer(task, seeds, dtype)
        self._healthy: Snapshot
        self._ablated: list[str]
        self._sums: Tensor

    def start(self, validation: Iterable[Batch]) -> None:
        self.gardener.start(self.score(validation))
        self._healthy = Snapshot(self.trainer)

    def begin_step(self) -> None:
        self.gardener.begin_step()
        self.trainer.begin_step(self.gardener.lr_factor)

    def validate(self, validation: Iterable[Batch]) -> None:
        self._ablated = slots_to_ablate(self.model)
        with self.trainer.autocast():
            self._sums = tally(self.model, self.task.objective, validation, self._ablated)

    def end_step(self, validation: Iterable[Batch]) -> None:
        train_loss = self.gardener.seeds.end_step()
        whole, *ablated = to_metrics(self._sums)
        initial_loss = self.gardener.states[0].signals.initial_loss
        healthy = is_healthy([train_loss or 0.0, whole.loss], initial_loss)
        if not healthy:
            self._healthy.roll_back()
            self.validate(validation)
            train_loss, (whole, *ablated) = None, to_metrics(self._sums)
        without = dict(zip(self._ablated, ablated, strict=True))
        self.gardener.end_step(train_loss, whole, without, rolled_back=not healthy)
        self._healthy = Snapshot(self.trainer)

    def score(self, batches: Iterable[Batch]) -> Metrics:
        with self.trainer.autocast():
            return to_metrics(tally(self.model, self.task.objective, batches))[0]

"""Defines an episode: one model's training run, in which a policy adds modules step by step."""

import time
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from itertools import islice
from types import MethodType

import torch
from torch import Tensor, nn

from esper.kasmina.calls import evaluating, with_batch_size
from esper.kasmina.copies import copy_with
from esper.kasmina.hosts import SegmentedHost
from esper.kasmina.subnetwork.resizing import Widen
from esper.leyline.actions import FactoredAction
from esper.leyline.reports import Metrics
from esper.leyline.slots import Sites
from esper.leyline.stages import InvalidStateMachineError
from esper.leyline.traces import EpisodeTrace, HostState
from esper.patches import allow_recompilations
from esper.seeding import seeded
from esper.tamiyo.masks import ActionMasks
from esper.tasks.fusing import Kernels
from esper.tasks.optimizers import NewOptimizer
from esper.tasks.task import Batch
from esper.tolaria.controller import GrowthController
from esper.tolaria.graphs import Graphs, can_capture
from esper.tolaria.isolation import Isolation
from esper.tolaria.precision import amp_dtype, autocast
from esper.tolaria.rollback import Rollback
from esper.tolaria.setup import EpisodeSetup, EpisodeSpec
from esper.tolaria.trainer import HostTrainer
from esper.tolaria.validation import validate

GRAPHED_BATCHES = 32  # gathered ahead, so that an episode enters its stream once for all of them


class Episode:
    """Runs one model's training (an episode) step by step, while a policy adds modules to it."""

    def __init__(
        self,
        setup: EpisodeSetup,
        spec: EpisodeSpec,
        host_optimizer: NewOptimizer | None = None,
        seed_optimizer: NewOptimizer | None = None,
        flops: tuple[float, float] | None = None,
        epoch_examples: float = 0.0,
    ) -> None:
        """Build the model, its policy and its trainer, and take a first validation score.

        By default the optimizers are the task's, and the budget is the setup's. A caller that draws
        the batches itself gives as `flops` its whole budget, and the part that is already spent.
        """
        task, settings, rng_seeds = setup.task, setup.settings, spec.rng_seeds
        self.setup, self.spec, self.host_seconds = setup, spec, 0.0
        self.batches: Iterator[Iterable[Batch]] = task.steps(rng_seeds.batches)
        self.isolated = Isolation(task.device, rng_seeds.dropout, settings.deterministic)
        with seeded(rng_seeds.weights):
            host = task.build_host().to(task.device)
        if settings.compile:
            compile_blocks(host, setup.sites)
        dtype = amp_dtype(settings.amp, task.device)
        self._autocast = partial(autocast, task.device, dtype)
        self._kernels = Kernels(task, host)
        scaler = torch.amp.GradScaler(task.device.type, enabled=dtype is torch.float16)

        self.controller = GrowthController(
            host,
            setup.sites,
            setup.costs,
            spec.policy,
            settings,
            rng_seeds,
            seed_optimizer or task.seed_optimizer(),
            scaler,
            setup.climb,
        )
        self.model, budget = self.controller.model, self.controller.budget
        budget.allowance = setup.allowance or budget.allowance
        planned, spent = flops or (setup.planned_flops, 0.0)
        self.controller.planned_flops, self.controller.flops_before = planned, spent
        self.controller.epoch_examples = epoch_examples
        for germination in spec.pregrown:
            self.model.add_fossil(germination)
        self.graphs: Graphs | None = None
        with self.isolated():
            self.controller.start(self.validate([])[0], task.objective.units)
        self.trainer = HostTrainer(
            task.objective,
            self.controller.seed_trainer,
            host_optimizer or task.host_optimizer(),
            self._autocast,
            self._kernels,
            scaler,
            task.loss_parts,
            settings.clip_grad_norm,
        )
        self.rollback = Rollback(self.trainer, self.state.signals.initial_loss)
        self.model.on_waking = self._after_waking if setup.climb else None
        if not (host_optimizer or seed_optimizer) and can_capture(setup):
            self.graphs = Graphs(self.trainer)

    @property
    def done(self) -> bool:
        """Tell whether the training run has taken all its decision steps."""
        return self.controller.done

    @property
    def state(self) -> HostState:
        """Return the latest observation of the model, on which the policy next decides."""
        return self.controller.states[-1]

    @property
    def masks(self) -> ActionMasks:
        """Return masks of the actions, such as adding a module, that the policy may take now."""
        return self.controller.masks(self.state)

    def step(self, action: FactoredAction | None = None) -> HostState:
        """Apply `action` (or the policy's), train for one step, and return the new observation."""
        step_group([self], [action])
        return self.state

    def fork(self) -> "Episode":
        """Return an independent copy of this training run, which will continue identically."""
        setup, past = self.setup, (*self.controller.states, *self.controller.steps)
        shared = setup, setup.costs, setup.blueprints, self.spec, self.trainer.objective
        sizes = setup.climb.sizes if setup.climb else ()
        self.isolated.wait()
        return copy_with(self, self.model.host, (*shared, *sizes, self.spec.policy, *past))

    def score(self, batches: Iterable[Batch]) -> Metrics:
        """Return the model's mean loss and quality (such as accuracy) on the given batches."""
        with self.isolated():
            return self._scores(batches, ())[0]

    def trace(self) -> EpisodeTrace:
        """Score the final model, and return a record of the run's observations and decisions."""
        task, spec, states = self.setup.task, self.spec, self.controller.states
        validation = self.score(task.scoring("validation"))
        test = self.score(task.scoring("test")) if spec.score_test else None
        with self.isolated():
            sample = task.sample(self.model.host) if spec.writes_sample else None
        return EpisodeTrace(
            list(states),
            list(self.controller.steps),
            validation,
            test,
            measure=task.objective.measure,
            train_samples=self.trainer.samples,
            device=str(next(self.model.host.parameters()).device),
            stable_at=next((n for n, state in enumerate(states) if state.signals.is_stable), None),
            host_seconds=self.host_seconds,
            sample=sample,
        )

    def train(self, batch: Batch) -> None:
        """Update the model's weights on one batch, using this run's own random state."""
        with self.isolated(batch):
            self.trainer.train_batch(batch)

    def train_on(self, batches: Sequence[Batch]) -> None:
        """Train on the batches at the current learning rates, from a graph if possible."""
        if self.graphs:
            with self.isolated(batches):
                self.graphs.train(batches)
        else:
            for batch in batches:
                self.train(batch)

    def validate(self, ablate: Sequence[str]) -> list[Metrics]:
        """Return the validation score, then one with each named added module switched off."""
        return self._scores(self.setup.step_validation, ablate, self.graphs)

    def _after_waking(self, widened: list[Tensor], widen: Widen) -> None:
        """Carry the optimizer's state over to wider weights, and roll back no further than here."""
        self.trainer.optimizers.widen_state(widened, widen)
        self.rollback.keep()

    def _scores(
        self, batches: Iterable[Batch], ablate: Sequence[str], graphs: Graphs | None = None
    ) -> list[Metrics]:
        started = time.perf_counter()
        eagerly = partial(validate, self.model, self.setup.task.objective, self._kernels)
        with self._autocast(), evaluating(self.setup.task.loss_parts):
            scores = (graphs.validate if graphs else eagerly)(batches, ablate)
        self.host_seconds += time.perf_counter() - started
        return scores


def step_group(episodes: Sequence[Episode], actions: Sequence[FactoredAction | None]) -> None:
    """Advance several training runs by one decision step, loading each shared batch only once."""
    if episodes[0].done:
        raise InvalidStateMachineError("The episode is over.")
    steps = [
        each.controller.step(each.validate, action, each.rollback)
        for each, action in zip(episodes, actions, strict=True)
    ]
    for episode, step in zip(episodes, steps, strict=True):
        with episode.isolated():
            next(step)
            episode.trainer.begin_step(episode.controller.lr_factor)
    costs, started = episodes[0].setup.costs, time.perf_counter()
    coming, ahead = iter(next(episodes[0].batches)), GRAPHED_BATCHES if episodes[0].graphs else 1
    while sized := [(batch, costs.examples_in(*batch)) for batch in islice(coming, ahead)]:
        last, _ = sized[-1]
        for episode in episodes:
            episode.train_on([batch for batch, n in sized if episode.controller.budget.take(n)])
    for episode in episodes if episodes[0].controller.is_in_last_step else ():
        if examples := episode.controller.budget.take_remainder():
            episode.train(with_batch_size(last, examples, costs.batch_axis))
    seconds = (time.perf_counter() - started) / len(episodes)
    for episode in episodes[1:]:
        episode.batches = deepcopy(episodes[0].batches)
    for episode, step in zip(episodes, steps, strict=True):
        episode.host_seconds += seconds
        with episode.isolated():
            next(step, None)


def compile_blocks(host: nn.Module, sites: Sites) -> None:
    """Wrap the `forward` of a model's main blocks in `torch.compile`, in place.

    Slots hook onto their outputs and stay eager, so a seed that germinates later takes effect,
    and neither a new seed nor a new alpha causes a recompilation.
    """
    if isinstance(host, SegmentedHost):
        blocks = list(host.blocks)
    else:
        blocks = [host.get_submodule(site.submodule) for site in sites.values()]
    # Blocks share one `forward`, and each needs graphs for training and for scoring.
    allow_recompilations(8 * len(blocks))
    for block in blocks:
        if isinstance(block.forward, MethodType):  # it stays one, so a copy runs its own weights
            block.forward = MethodType(torch.compile(block.forward.__func__, dynamic=False), block)

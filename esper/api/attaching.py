"""`esper.attach`: growth inside a training loop of the user's own."""

import os
import warnings
from collections.abc import Callable, Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn

from esper.api.growing import check_new_optimizer
from esper.api.grown import GrowthResult, growth_result
from esper.config import GrowConfig
from esper.errors import ConfigError
from esper.kasmina.calls import Inputs, with_batch_size
from esper.kasmina.grown import bare_host
from esper.kasmina.model import MorphogeneticModel, check_host, copy_of
from esper.kasmina.registry import BlueprintRegistry
from esper.kasmina.sites import evaluating, find_sites, topology_of
from esper.kasmina.slot import SeedSlot
from esper.leyline.growth import StepRecord, step_record
from esper.leyline.measures import POINTS_PER_NAT
from esper.leyline.reports import Metrics
from esper.nissa.console import plain_console
from esper.nissa.growth import say_slots
from esper.simic.environment import lifecycle_rules
from esper.simic.gardener import Gardener
from esper.simic.policies import policy_by_choice
from esper.simic.seeding import Stream, derive
from esper.tasks.loaders import RATES, adamw
from esper.tasks.optimizers import NewOptimizer
from esper.tolaria.seeds import SeedTrainer
from esper.tolaria.validation import slots_to_ablate

Validate = Callable[[], float | Tensor | tuple[float | Tensor, float | Tensor]]
TOO_LOW_FOR_ONE_PERCENT = 3.0  # a cross-entropy


class Controller:
    """Holds the seeds and their optimizers. The host, its optimizer and the loop stay yours."""

    def __init__(self, gardener: Gardener, example: Inputs) -> None:
        self._gardener, self._model, self._example = gardener, gardener.model, example
        self._as_validated: dict[str, SeedSlot] | None = None  # until training goes on

    def after_batch(self, loss: Tensor | float) -> None:
        """Train the seeds. Call it after `loss.backward()`, before the gradients are cleared."""
        if not self._model.host.training:
            warnings.warn("New seeds learn nothing until you call model.train().", stacklevel=2)
        self._as_validated = None
        self._gardener.seeds.after_backward(torch.as_tensor(loss).detach().float().mean())

    def after_validation(self, validate: Validate) -> StepRecord | None:
        """End a step and decide on the next. The first call only begins one, and returns None.

        `validate` returns the mean validation loss, or that and the accuracy from 0 to 100. It is
        called once, and once more for each seed that is being judged.
        """
        gardener, record = self._gardener, None
        train_loss = gardener.seeds.end_step()
        if gardener.done:
            return None
        if gardener.states and train_loss is None:
            raise ConfigError("The seeds have not trained in this step. Call after_batch(loss).")
        validation, ablated = self._measure(validate), {}
        for slot in slots_to_ablate(self._model):
            with self._model.force_alpha(slot, 0.0):
                ablated[slot] = self._measure(validate)
        if gardener.states:
            gardener.end_step(train_loss, validation, ablated)
            record = step_record(gardener.steps[-1], gardener.states[-1])
        else:
            gardener.start(validation)
        if not gardener.done:
            with torch.inference_mode(False):
                self._as_validated = deepcopy(self._model.slots)
                gardener.begin_step()
        return record

    def result(self) -> GrowthResult:
        """A copy of the model as it has grown so far. Right after a validation, as validated."""
        model = copy_of(self._model)
        if self._as_validated:
            model.slots = deepcopy(self._as_validated)
        return growth_result(self._gardener, model, self._example)

    def detach(self) -> None:
        """Take the slots off the host, which then runs without its seeds."""
        self._model.detach()

    def _measure(self, validate: Validate) -> Metrics:
        if not callable(validate):
            raise ConfigError(
                "after_validation takes the function that validates, and not its result, "
                "since it also has to measure the model without each seed."
            )
        with evaluating(self._model), torch.no_grad():
            found = validate()
        try:
            loss, *accuracy = map(float, found if isinstance(found, tuple | list) else [found])
            (quality,) = accuracy or [-POINTS_PER_NAT * loss]
        except (TypeError, ValueError, RuntimeError):
            raise ConfigError(
                f"validate must return the loss, or the loss and the accuracy; got {found!r}."
            ) from None
        if accuracy and 0 < quality <= 1 and loss < TOO_LOW_FOR_ONE_PERCENT:
            warnings.warn("The accuracy looks like a share. Give it from 0 to 100.", stacklevel=3)
        return Metrics(loss, quality)


def attach(
    model: nn.Module,
    example_input: Inputs,
    *,
    policy: str | os.PathLike[str] = GrowConfig.policy,
    slots: Sequence[str] | None = None,
    episode_length: int = GrowConfig.episode_length,
    seed_optimizer: NewOptimizer | None = None,
    scaler: torch.amp.GradScaler | None = None,
    max_params: int | None = None,
    seed: int = GrowConfig.seed,
    quiet: bool = False,
) -> Controller:
    """Put slots on `model` itself. Its outputs stay as they are until a seed is blended in."""
    check_host(model)
    check_new_optimizer("seed_optimizer", seed_optimizer)
    config = GrowConfig(os.fspath(policy), episode_length, seed, max_params)
    sites = find_sites(bare_host(model), example_input, slots)
    new_policy, settings = policy_by_choice(config.policy, sites, config.episode_length)
    topology, rules = topology_of(sites), lifecycle_rules(settings, config.max_params)
    blueprints = BlueprintRegistry.blueprints(topology)
    own_seed = derive(config.seed, Stream.ENVIRONMENTS)
    growing = MorphogeneticModel(model, sites, blueprints, rules, derive(own_seed, Stream.SEEDS))
    seeds = SeedTrainer(
        growing,
        seed_optimizer or adamw(RATES[topology]),
        settings.gradient_telemetry_stride,
        scaler,
    )
    say_slots({slot: site.submodule for slot, site in sites.items()}, plain_console(quiet))
    tamiyo = new_policy(derive(own_seed, Stream.POLICY))
    return Controller(
        Gardener(seeds, tamiyo, config.episode_length), with_batch_size(example_input, 2)
    )

"""This module specifies the slotwise policy network's features and size, and builds it."""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any, Self

from esper.errors import ConfigError
from esper.leyline.actions import LifecycleOp
from esper.leyline.reports import Reports
from esper.leyline.signals import TrainingSignals
from esper.seeding import seeded, single_thread
from esper.tamiyo.heads import PolicyNetwork
from esper.tamiyo.masks import ActionMasks
from esper.tamiyo.policy import HostSpec, PolicyFactory
from esper.tamiyo.slotwise.features import FEATURES, observe, space_of
from esper.tamiyo.slotwise.network import SlotwiseNetwork
from esper.tamiyo.slotwise.policy import SlotwiseTamiyo, is_too_late
from esper.tamiyo.space import ActionSpace


@dataclass(frozen=True)
class SlotwiseFit:
    """This saved specification builds the slotwise policy's network and its observations."""

    memory_size: int
    blueprint_kwargs: dict[str, dict[str, Any]] = field(default_factory=dict)
    unseen_rate: float | None = None  # the value that its predicted gains were measured with
    features: list[str] = field(default_factory=lambda: list(FEATURES))
    kind: str = "slotwise"

    @property
    def view(self) -> Self:
        """This is the adapter from training state to network inputs, which is this same object."""
        return self

    def observe(self, signals: TrainingSignals, reports: Reports) -> list[list[list[float]]]:
        """Compute a feature vector for each kind of module at each place it could be added."""
        return observe(signals, reports, self.features)

    def space(self, reports: Reports) -> ActionSpace:
        """Return the action space: the model's attachment points and the module kinds for them."""
        return space_of(reports)

    def offered(
        self, masks: ActionMasks, signals: TrainingSignals, reports: Reports
    ) -> ActionMasks:
        """Return masks that also forbid adding unmeasured modules, or any too late in training."""
        pairs = product(reports, space_of(reports).blueprints)
        unmeasured = {(slot, name) for slot, name in pairs if name not in reports[slot].candidates}
        if is_too_late(signals):
            masks = replace(masks, slots_for={**masks.slots_for, LifecycleOp.GERMINATE: ()})
        return replace(masks, barred=masks.barred | unmeasured)

    @single_thread()  # orthogonal weights round differently with each number of threads
    def new_network(self, rng_seed: int = 0) -> SlotwiseNetwork:
        """Build an untrained network, with weights drawn from the random seed `rng_seed`."""
        with seeded(rng_seed):
            return SlotwiseNetwork(self.features, self.memory_size)

    def player(self, network: PolicyNetwork, deterministic: bool = False) -> PolicyFactory:
        """Return a factory of policies that act with `network`."""
        return partial(SlotwiseTamiyo, network, self, deterministic=deterministic)

    def check(self, source: str, host: HostSpec, to_train_as: Any = None) -> None:
        """Raise `ConfigError` if the policy has unknown features or differs from the run's.

        The host is not checked, since this policy can act on any.
        """
        if unknown := [name for name in self.features if name not in FEATURES]:
            raise ConfigError(f"The policy in {source} reads {unknown[0]!r}; upgrade Esper.")
        for key in ("memory_size", "blueprint_kwargs") if to_train_as else ():
            if (own := getattr(self, key)) != (needed := getattr(to_train_as, key)):
                raise ConfigError(
                    f"The policy in {source} was trained with {key}={own}, and this run has "
                    f"{needed}. Make them the same."
                )

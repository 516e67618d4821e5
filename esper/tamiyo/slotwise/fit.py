"""This module configures and builds the policy network that scores modules to add to a model."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product
from typing import Any, Self

from esper.errors import ConfigError
from esper.leyline.actions import LifecycleOp
from esper.leyline.reports import Reports
from esper.leyline.signals import TrainingSignals
from esper.leyline.slots import SLOT_ORDER
from esper.seeding import seeded, single_thread
from esper.tamiyo.features import SIZE_FEATURES, reads_sizes
from esper.tamiyo.heads import PolicyNetwork
from esper.tamiyo.masks import ActionMasks
from esper.tamiyo.policy import HostSpec, PolicyFactory
from esper.tamiyo.slotwise.features import FEATURES, observe, space_of
from esper.tamiyo.slotwise.network import SlotwiseNetwork
from esper.tamiyo.slotwise.policy import SlotwiseTamiyo, is_too_late
from esper.tamiyo.space import ActionSpace
from esper.tamiyo.users import UsersFeature, users_features


@dataclass(frozen=True)
class SlotwiseFit:
    """These saved settings build the policy network that scores modules to add, and its inputs."""

    memory_size: int
    blueprint_kwargs: dict[str, dict[str, Any]] = field(default_factory=dict)
    unseen_rate: float | None = None  # the value that its predicted gains were measured with
    features: list[str] = field(default_factory=lambda: list(FEATURES))
    kind: str = "slotwise"
    users_features: dict[str, dict[str, Any]] = field(default_factory=dict)  # their settings

    @cached_property
    def wakes(self) -> bool:
        """This tells whether the network chooses a starting size and wakes dormant parts."""
        return reads_sizes(self.features)

    @cached_property
    def _users(self) -> list[UsersFeature]:
        return users_features(self.users_features, SLOT_ORDER[:1])  # each is moved to every slot

    @property
    def view(self) -> Self:
        """This returns `self`, which also converts training metrics to the policy's inputs."""
        self._users  # noqa: B018  # a worker gets the functions, and need not look them up
        return self

    def observe(self, signals: TrainingSignals, reports: Reports) -> list[list[list[float]]]:
        """Return the policy's input vector for each kind of module and layer it could follow."""
        return observe(signals, reports, self.features, self._users)

    def space(self, reports: Reports) -> ActionSpace:
        """Return the action space: the layers that a module can follow, and the module kinds."""
        return space_of(reports, self.wakes)

    def offered(
        self, masks: ActionMasks, signals: TrainingSignals, reports: Reports
    ) -> ActionMasks:
        """Return masks that also forbid adding a module of unknown size, or too near the end."""
        pairs = product(reports, space_of(reports).blueprints)
        unmeasured = {(slot, name) for slot, name in pairs if name not in reports[slot].candidates}
        if is_too_late(signals):
            masks = replace(masks, slots_for={**masks.slots_for, LifecycleOp.GERMINATE: ()})
        return replace(masks, barred=masks.barred | unmeasured)

    @single_thread()  # orthogonal weights round differently with each number of threads
    def new_network(self, rng_seed: int = 0) -> SlotwiseNetwork:
        """Return an untrained policy network, initialised from the random seed `rng_seed`."""
        with seeded(rng_seed):
            return SlotwiseNetwork([*self.features, *map(str, self._users)], self.memory_size)

    def player(self, network: PolicyNetwork, deterministic: bool = False) -> PolicyFactory:
        """Return a function that builds a policy, which chooses its actions with `network`."""
        return partial(SlotwiseTamiyo, network, self.view, deterministic=deterministic)

    def check(self, source: str, host: HostSpec, to_train_as: Any = None) -> None:
        """Raise `ConfigError` if a saved policy needs unknown inputs or other run settings.

        The host is not checked, since this policy can act on any.
        """
        if unknown := [name for name in self.features if name not in {*FEATURES, *SIZE_FEATURES}]:
            raise ConfigError(f"The policy in {source} reads {unknown[0]!r}; upgrade Esper.")
        for key in ("memory_size", "blueprint_kwargs", "users_features") if to_train_as else ():
            if (own := getattr(self, key)) != (needed := getattr(to_train_as, key)):
                raise ConfigError(
                    f"The policy in {source} was trained with {key}={own}, and this run has "
                    f"{needed}. Make them the same."
                )

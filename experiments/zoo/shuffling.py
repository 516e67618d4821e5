"""Shows a policy another model's observations, to find out whether it gains from its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from esper.api.grow import policy_and_settings
from esper.config import GrowConfig
from esper.leyline.actions import TamiyoDecision
from esper.leyline.reports import Reports, Rung
from esper.leyline.signals import TrainingSignals
from esper.leyline.slots import Sites
from esper.tamiyo.masks import ActionMasks
from esper.tamiyo.policy import starter_of

Seen = tuple[TrainingSignals, Reports]


@dataclass
class Observations:
    """Holds the size at which a policy started one model, and what it saw at each step."""

    start: int = 0
    steps: list[Seen] = field(default_factory=list)

    def __deepcopy__(self, _memo: dict) -> "Observations":
        return self  # `grow` copies its policy, and each copy must write here


class Watched:
    """Plays a policy, and records its observations or replaces them with a `donor`'s."""

    def __init__(self, policy: str, sites: Sites, donor: Observations | None = None) -> None:
        factory, settings = policy_and_settings(policy, sites, GrowConfig(), trust=())
        self._policy, self.lifecycle_rules = factory(0), settings.rules
        self._donor, self.observations = donor, Observations()

    def starting_rung(self, ladder: Sequence[Rung]) -> int:
        if self._donor:  # the donor's ladder would lead the policy to the donor's choice
            return self._donor.start and min(self._donor.start, len(ladder) - 1)
        starter: Callable = starter_of(self._policy) or (lambda _: 0)
        self.observations.start = starter(ladder)
        return self.observations.start

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        self.observations.steps.append(seen := (signals, reports))
        if self._donor:
            seen = swapped(seen, self._donor.steps[signals.metrics.step])
        return self._policy.decide(*seen, masks)


def swapped(own: Seen, other: Seen) -> Seen:
    """Return another model's training and structure, around this one's seeds and legal choices."""
    (signals, reports), (other_signals, others) = own, other
    donors, mixed = list(others.values()), {}
    for number, (slot, report) in enumerate(reports.items()):
        donor = donors[max(number + len(donors) - len(reports), 0)]  # last to last
        mixed[slot] = replace(
            report,
            width=donor.width,
            surroundings=donor.surroundings,
            prices={name: donor.prices.get(name, each) for name, each in report.prices.items()},
            candidates={n: donor.candidates.get(n, each) for n, each in report.candidates.items()},
        )
    sizes = {"rung": signals.metrics.rung, "ladder": signals.metrics.ladder}
    return replace(other_signals, metrics=replace(other_signals.metrics, **sizes)), mixed

"""Two rivals that need no judgement: grow the most, or repeat what the policy usually does."""

from collections import Counter
from collections.abc import Sequence

from esper.leyline.actions import TEMPOS, FactoredAction, LifecycleOp, TamiyoDecision
from esper.leyline.reports import Reports
from esper.leyline.signals import TrainingSignals
from esper.leyline.traces import EpisodeTrace
from esper.tamiyo.masks import ActionMasks
from esper.tamiyo.plans import PlannedTamiyo
from esper.tamiyo.recipes import Recipe, recipe_of


class HeavyTamiyo(PlannedTamiyo):
    """Grows the largest seed in every slot, from the last to the first, as fast as can be."""

    def __init__(self, rng_seed: int = 0) -> None:
        super().__init__({})

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        for slot in reversed(masks.slots_for[LifecycleOp.GERMINATE]):
            prices = reports[slot].prices
            largest = max(prices, key=prices.__getitem__)
            action = FactoredAction(LifecycleOp.GERMINATE, slot, largest, tempo=min(TEMPOS))
            return TamiyoDecision(action, "the largest seed")
        return super().decide(signals, reports, masks)


def usual_recipe(traces: Sequence[EpisodeTrace]) -> Recipe:
    """The commonest. Among equals, the one whose actions the other episodes share the most."""
    recipes = Counter(tuple(recipe_of(trace).items()) for trace in traces)

    def differences(recipe: tuple[object, ...]) -> int:
        return sum(len({*recipe} ^ {*other}) for other in recipes.elements())

    return dict(min(recipes, key=lambda recipe: (-recipes[recipe], differences(recipe))))

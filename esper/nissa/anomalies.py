"""This module detects unhealthy PPO updates, and turns on more detailed logging after one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from esper.config import TelemetryConfig
from esper.leyline.events import Anomaly, Update

WATCHED = {"discarded", "ratio_min", "ratio_max", "explained_variance"}
RATIO_LIMITS = (0.1, 5.0)
RARE = 0.01
COLLAPSED_ENTROPY = 0.001
LOW_EXPLAINED_VARIANCE = 0.0  # no better than a constant
WARM_UP_ROUNDS = 10
LOW_ROUNDS = 10


@dataclass
class AnomalyDetector:
    """This class checks PPO updates for NaNs, extreme ratios, entropy collapse and a poor critic.

    It reports a lasting fault once, when it begins.
    """

    config: TelemetryConfig
    raised_until: int = 0
    low_rounds: int = 0
    collapsed: bool = False

    def level(self, number: int) -> str:
        """Return the log verbosity for PPO iteration `number`, which is higher after an anomaly."""
        raised = number <= self.raised_until and self.config.level != "DEBUG"
        return self.config.anomaly_level if raised else self.config.level

    def check(self, number: int, update: Update) -> list[Anomaly]:
        """Return the signs of trouble in a PPO update, and turn on detailed logging if any."""
        is_ppo_update = update.stats.keys() >= WATCHED
        anomalies = list(self._find(number, update)) if is_ppo_update else []
        if anomalies:
            self.raised_until = number + self.config.anomaly_rounds
        return anomalies

    def state_dict(self) -> dict[str, int]:
        """Return the detector's state, for a checkpoint."""
        return {name: value for name, value in vars(self).items() if name != "config"}

    def _find(self, number: int, update: Update) -> Iterator[Anomaly]:
        stats = update.stats
        if stats["discarded"]:
            yield Anomaly(number, "not_finite", "the update had NaN or infinity, and was discarded")
            return
        low, high = stats["ratio_min"], stats["ratio_max"]
        fell = low < RATIO_LIMITS[0] and not _only_rare_actions_fell(update)
        if fell or high > RATIO_LIMITS[1]:
            message = f"ratios ran from {low:.3g} to {high:.3g}; try a lower ppo.lr"
            yield Anomaly(number, "ratio", message, update.diagnostic)

        # Absent if no step had more than one legal op, and then nothing has collapsed.
        was_collapsed, self.collapsed = (
            self.collapsed,
            stats.get("entropy/op", 1) < COLLAPSED_ENTROPY,
        )
        if self.collapsed and not was_collapsed:
            yield Anomaly(
                number, "entropy", "the policy has stopped exploring; see ppo.entropy_coef"
            )

        is_low = number > WARM_UP_ROUNDS and stats["explained_variance"] < LOW_EXPLAINED_VARIANCE
        self.low_rounds = self.low_rounds + 1 if is_low else 0
        if self.low_rounds == LOW_ROUNDS:
            message = f"the value has explained none of the returns for {LOW_ROUNDS} rounds"
            yield Anomaly(number, "explained_variance", message)


def _only_rare_actions_fell(update: Update) -> bool:
    """Return whether every too-low PPO probability ratio belongs to an already rare action."""
    worst, far = update.diagnostic.worst, math.log(RATIO_LIMITS[0])
    fallen = [each for each in worst if each.new_log_prob - each.old_log_prob < far]
    is_whole_list = 0 < len(fallen) < len(worst)
    return is_whole_list and all(each.old_log_prob < math.log(RARE) for each in fallen)

"""This module decides which of two reward functions trained the better policy in an A/B run."""

from collections.abc import Mapping, Sequence
from typing import Any

from esper.leyline.events import RoundRecord, last_rounds

DUEL_FORMAT = 1


def judge_duel(histories: Mapping[str, Sequence[RoundRecord]]) -> dict[str, Any]:
    """Return the winner of an A/B run, if any, by a paired test of the last iterations' scores."""
    from esper.evaluation.intervals import paired_difference  # SciPy is slow to load

    first, second = histories
    gains = [[record.gain for record in last_rounds(history)] for history in histories.values()]
    count = len(gains[0])
    result = {"format": DUEL_FORMAT, "arms": [first, second], "rounds": count, "winner": None}
    if count < 2:
        diff = gains[0][0] - gains[1][0]
        verdict = f"{first} − {second}: {diff:+.2f} in one round, too few for an interval."
        return result | {"diff": diff, "ci": None, "verdict": verdict}
    found = paired_difference(*gains)
    winner = (first if found.mean > 0 else second) if found.is_clear else None
    verdict = f"{first} − {second}: {found} points of gain over the last {count} rounds; "
    verdict += f"{winner} wins." if winner else "no clear difference."
    ci = [found.low, found.high]
    return result | {"diff": found.mean, "ci": ci, "winner": winner, "verdict": verdict}

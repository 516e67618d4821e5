import pytest

from esper.leyline.events import RoundRecord
from esper.nissa.duel import judge_duel


@pytest.mark.parametrize(
    ("lead", "winner"), [([1, 1.1, 0.9], "a"), ([-1, -1.1, -0.9], "b"), ([3, -1, 1], None)]
)
def test_a_winner_is_named_only_if_there_is_one(lead, winner):
    luck = [0, 0, 0, 10, -20, 5]
    gains = {"a": [x + y for x, y in zip(luck, [9, 9, 9, *lead], strict=True)], "b": luck}
    duel = judge_duel({k: [RoundRecord(0, g, 0, 0, 0, 0) for g in v] for k, v in gains.items()})
    assert duel["winner"] == winner
    assert duel["verdict"].endswith(f"{winner} wins." if winner else "no clear difference.")

import numpy as np
import pytest

from esper.evaluation.intervals import estimate, paired_difference
from esper.nissa.comparison import verdict


@pytest.mark.parametrize("size", [3, 30])
def test_intervals_cover_the_truth_95_times_in_100(size):
    draw = np.random.default_rng(0)
    hosts = draw.normal(0, 10, (1500, size))
    firsts = hosts + draw.normal(2, 1, hosts.shape)
    intervals = list(map(paired_difference, firsts, hosts))
    assert np.mean([each.low < 2 < each.high for each in intervals]) == pytest.approx(
        0.95, abs=0.015
    )
    assert np.median([each.high - each.low for each in intervals]) < 5  # the hosts' luck cancels


def test_an_interval_by_hand():
    assert str(estimate([1.0, 2.0, 3.0])) == "+2.00 [-0.48, +4.48]"


@pytest.mark.parametrize(
    ("ci", "words"),
    [
        ([0.1, 1], "learned is better"),
        ([-1, -0.1], "learned is worse"),
        ([-0.1, 1], "no clear difference"),
        ([0, 0], "no clear difference"),
    ],
)
def test_a_winner_is_named_only_if_there_is_one(ci, words):
    assert verdict({"diff": sum(ci) / 2, "ci": ci}) == words

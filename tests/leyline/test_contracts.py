from itertools import permutations

import pytest

from esper.leyline.reports import rent
from esper.leyline.slots import ordered_slots
from esper.leyline.stages import TRANSITIONS, SeedStage


@pytest.mark.parametrize("names", list(permutations(["late", "extra", "early"])))
def test_slots_come_in_one_order(names):
    assert ordered_slots(names) == ("early", "late", "extra")


def test_every_live_stage_can_be_pruned_and_a_fossil_goes_nowhere():
    prunable = {stage for stage, moves in TRANSITIONS.items() if SeedStage.PRUNED in moves}
    assert prunable == {stage for stage in SeedStage if stage.is_live}
    assert TRANSITIONS[SeedStage.FOSSILIZED] == ()


def test_rent_is_charged_by_the_doubling():
    assert [rent(params, 100, 0.5) for params in (100, 200, 400)] == [0, 0.5, 1]

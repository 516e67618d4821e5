"""This module lets a policy choose a model's starting size with its ordinary decisions.

Before the first batch, the sizes are offered one by one from the whole model down. Waking accepts
the size on offer, and waiting asks for the next. Offers cost no compute.
"""

from collections.abc import Callable, Sequence

from esper.leyline.reports import Rung, SeedStateReport
from esper.leyline.signals import StepMetrics
from esper.leyline.slots import SLOT_ORDER
from esper.leyline.traces import HostState
from esper.tamiyo.tracker import SignalTracker


def offer_of(ladder: Sequence[Rung]) -> HostState:
    """Return the state in which a policy is offered the last size of `ladder`.

    Nothing has been measured yet, so only the ladder in it has a meaning.
    """
    sizes = ladder[-1].params, ladder[0].params
    metrics = StepMetrics(0, 1, 0, 0, 0, *sizes, 1, rung=len(ladder), ladder=tuple(ladder))
    reports = {slot: SeedStateReport(slot) for slot in SLOT_ORDER}
    return HostState(SignalTracker().peek(metrics, reports), reports)


def accepted_rung(ladder: Sequence[Rung], accepts: Callable[[HostState], bool]) -> int:
    """Return the first rung that is accepted, or else the last. No lower rung is read."""
    offered: list[Rung] = []
    for rung in ladder:
        offered.append(rung)
        if accepts(offer_of(offered)):
            break
    return len(offered) - 1

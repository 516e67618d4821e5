"""This module plays several policies on the same hosts, and computes their gains."""

from collections.abc import Mapping, Sequence

from esper.evaluation.comparison import gains_on_test
from esper.leyline.traces import EpisodeTrace, PairedEpisode
from esper.simic.scenario import Scenario
from esper.tamiyo.policy import PolicyFactory
from esper.tolaria.setup import EpisodeSpec
from esper.workers.placement import place
from esper.workers.pool import open_pool, play_on_hosts

Traces = Sequence[EpisodeTrace]


def pool_for(scenario: Scenario, hosts: int):
    """Open a pool of workers to train that many hosts at once."""
    hardware = scenario.hardware
    return open_pool(scenario.setup, hardware, place(hardware, hosts), print)


def play(
    scenario: Scenario, hosts: Sequence[EpisodeSpec], policies: Mapping[str, PolicyFactory]
) -> dict[str, Traces]:
    """Play every policy on every host, and return the traces by policy."""
    with pool_for(scenario, len(hosts)) as pool:
        played = zip(*play_on_hosts(pool, hosts, list(policies.values())), strict=True)
        return dict(zip(policies, played, strict=True))


def gains(scenario: Scenario, traces: Traces, twins: Traces) -> list[float]:
    """Return each trace's gain over its twin, on the test split if scored, or else on validation.

    The twin cancels out of a difference in gain, so to get a lead over a baseline, pass its traces
    as `twins`.
    """
    rent_weight = scenario.config.rent_weight
    if twins[0].test:
        return gains_on_test(traces, twins, rent_weight)
    return [PairedEpisode(*pair, 0, rent_weight).gain for pair in zip(traces, twins, strict=True)]

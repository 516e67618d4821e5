"""What the studies share: several policies on the same hosts, and the gains between them."""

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
    hardware = scenario.hardware
    return open_pool(scenario.setup, hardware, place(hardware, hosts), print)


def play(
    scenario: Scenario, hosts: Sequence[EpisodeSpec], policies: Mapping[str, PolicyFactory]
) -> dict[str, Traces]:
    """By policy, its trace on each host."""
    with pool_for(scenario, len(hosts)) as pool:
        played = zip(*play_on_hosts(pool, hosts, list(policies.values())), strict=True)
        return dict(zip(policies, played, strict=True))


def gains(scenario: Scenario, traces: Traces, twins: Traces) -> list[float]:
    """On the test split if that was scored, and else on validation.

    The twin cancels out of a difference in gain, so for a lead the rival can stand in its place.
    """
    rent_weight = scenario.config.rent_weight
    if twins[0].test:
        return gains_on_test(traces, twins, rent_weight)
    return [PairedEpisode(*pair, 0, rent_weight).gain for pair in zip(traces, twins, strict=True)]

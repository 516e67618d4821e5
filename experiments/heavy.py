"""The rival that needs no search: the largest blueprint in every slot, at once."""

from functools import partial

from esper import TrainingConfig
from esper.config import EvalConfig
from esper.simic.evaluation import fresh_hosts, gains_on_test
from esper.simic.hardware import place
from esper.simic.rounds import play_on_hosts
from esper.simic.workers.pool import open_pool
from esper.simic.world import load_world
from esper.tamiyo.plans import PlannedTamiyo, simple_plans
from esper.tamiyo.policy import NeverTamiyo


def heavy_gains(config: TrainingConfig, count: int) -> list[float]:
    """Its test gain on each of the hosts that `esper-eval` uses."""
    world, hosts = load_world(config), fresh_hosts(count, EvalConfig.seed)
    plan = simple_plans(world.space)[world.space.blueprints.index("conv_heavy")]
    with open_pool(world, place(config.hardware, count), print) as pool:
        played = play_on_hosts(pool, hosts, [partial(PlannedTamiyo, plan), NeverTamiyo])
        traces, twins = zip(*played, strict=True)
    return gains_on_test(traces, twins, config.rent_weight)

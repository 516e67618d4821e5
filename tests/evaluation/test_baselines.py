from dataclasses import replace
from functools import partial

import pytest

from esper.evaluation import plain
from esper.evaluation.baselines import HeavyTamiyo, fresh_hosts, play_all, usual_recipe
from esper.leyline.traces import PairedEpisode
from esper.tamiyo.baselines import NeverTamiyo
from esper.tamiyo.plans import PlannedTamiyo
from esper.tamiyo.recipes import ScriptedTamiyo, recipe_of
from esper.tasks.resizing import Resize
from esper.tolaria.groups import run_episodes
from esper.tolaria.setup import StandIn
from esper.workers.placement import place
from esper.workers.pool import InlinePool
from tests.support import germinate, play, tiny_scenario


def test_heavy_grows_the_largest_seed_in_every_slot():
    (episode,) = play(tiny_scenario(max_epochs=8), HeavyTamiyo)
    grown = {seed.slot: seed.blueprint for seed in episode.trace.grown}
    assert grown == dict.fromkeys(("early", "mid", "late"), "conv_heavy")


def test_the_usual_recipe_is_the_commonest_or_else_the_most_central():
    both = {0: germinate("mid"), 1: germinate("late")}
    recipes = {0: germinate("mid")}, both, {1: germinate("late")}
    mid, two, late = (each.trace for each in play(tiny_scenario(max_epochs=2), *recipes))
    assert usual_recipe([mid, two, late, late]) == (recipe_of(late), 0)
    assert usual_recipe([mid, two, late]) == (both, 0)


@pytest.mark.parametrize("budget", ["compute", "batches"])
def test_plain_is_the_best_size_on_validation_for_the_policys_compute(budget, monkeypatch):
    monkeypatch.setattr(plain, "GRID", [Resize(), Resize(2), Resize(1, (1,))])
    scenario, hosts = tiny_scenario(budget=budget, task={"batches_per_step": 8}), fresh_hosts(1, 0)
    pool = InlinePool(scenario.setup, place(scenario.hardware, 1))
    traces = play_all({"learned": HeavyTamiyo, "never": NeverTamiyo}, pool, hosts, lambda: None)
    (chosen,) = plain.play_plain(pool, hosts, traces, scenario.config, tries_flattening=False)

    (learned,), (twin,) = traces["learned"], traces["never"]
    assert not chosen.grown and chosen.train_flops == pytest.approx(learned.train_flops, rel=0.01)
    effort = 1 if budget == "compute" else learned.train_flops / twin.train_flops
    specs = [replace(hosts[0], stand_in=StandIn(size, effort)) for size in plain.GRID]
    gains = {
        trace.params: PairedEpisode(trace, twin, 0, scenario.config.rent_weight).gain
        for trace in run_episodes(scenario.setup, specs)
    }
    assert len(gains) == 3 and gains[chosen.params] == max(gains.values())


def by_parity(rng_seed):
    return PlannedTamiyo({0: germinate("mid" if rng_seed % 2 else "late")})


def test_replay_is_the_usual_recipe_played_blind_on_every_host():
    scenario, hosts = tiny_scenario(budget="compute"), fresh_hosts(5, 0)
    pool = InlinePool(scenario.setup, place(scenario.hardware, 1))
    traces = play_all({"learned": by_parity}, pool, hosts, lambda: None)
    blind = partial(ScriptedTamiyo, usual_recipe(traces["learned"]).actions)
    played = run_episodes(scenario.setup, [replace(host, policy=blind) for host in hosts])
    assert [each.test for each in traces["replay"]] == [each.test for each in played]
    assert len({tuple(recipe_of(each).values()) for each in traces["learned"]}) == 2


def test_all_rivals_spend_alike():
    scenario = tiny_scenario(budget="compute", task={"batches_per_step": 8})
    pool = InlinePool(scenario.setup, place(scenario.hardware, 1))
    policies = {"learned": HeavyTamiyo, "never": NeverTamiyo}
    traces = play_all(policies, pool, fresh_hosts(1, 0), lambda: None)
    spent = [trace.train_flops for (trace,) in traces.values()]
    assert len(spent) == 4 and max(spent) < 1.01 * min(spent)

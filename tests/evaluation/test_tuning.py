"""An evaluation tunes its baselines on rehearsals, and finds each host's own best plan."""

from dataclasses import asdict, replace
from statistics import fmean

import pytest

import esper
from esper.config import HeuristicConfig, preset
from esper.evaluation.baselines import fresh_hosts
from esper.evaluation.tuning import best_settings
from esper.tasks.registry import load_task
from tests.support import sizing_config


@pytest.fixture(scope="module")
def run_on_recorded(tmp_path_factory):
    config = replace(preset("recorded"), rounds=1, envs=2)
    return esper.train(config, run_dir=tmp_path_factory.mktemp("run"), quiet=True).run_dir


def test_the_oracle_plays_the_plan_that_was_best_with_other_random_seeds(run_on_recorded):
    evaluation = esper.evaluate(run_on_recorded, episodes=12, tuning_hosts=12, quiet=True)
    task, expected, luckiest = load_task(preset("recorded").task), [], []
    for spec in fresh_hosts(12, 0, task):
        host, repeat = task.draw(spec.rng_seeds, "test")
        twin, *_ = runs = host.repeats[repeat]
        fixed = [n for n, run in enumerate(runs) if not run.actions]
        best = max(fixed, key=host.gains(1 - repeat, 0.5).__getitem__)
        expected.append(runs[best].test.quality - twin.test.quality)
        luckiest.append(max(run.test.quality for run in runs) - twin.test.quality)
    found = evaluation["policies"]["oracle"]["gains"]
    assert sum(own == pytest.approx(each) for own, each in zip(found, expected, strict=True)) > 5
    assert evaluation["policies"]["oracle"]["gain"] < fmean(luckiest)
    assert evaluation["recipe_start"] > 0 and evaluation["policies"]["recipe"]["gain"] > 0
    assert evaluation["heuristic"] != asdict(HeuristicConfig())


def test_a_heuristic_that_is_given_is_not_tuned_and_no_hosts_means_no_tuning(run_on_recorded):
    given = esper.evaluate(run_on_recorded, episodes=2, heuristic={"tempo": 5}, quiet=True)
    assert given["heuristic"] == asdict(HeuristicConfig(tempo=5)) and "oracle" in given["versus"]
    untuned = esper.evaluate(run_on_recorded, episodes=2, tuning_hosts=0, quiet=True)
    assert untuned["heuristic"] == asdict(HeuristicConfig())
    assert not {"oracle", "recipe"} & set(untuned["versus"])


def test_the_search_finds_a_blueprint_that_pays_only_alone_and_the_best_sizing():
    def score(changes):
        settings = HeuristicConfig(**changes)
        is_alone = settings.last_germination == 0.15 and settings.blueprints == ["b"]
        return 10 * is_alone - abs(settings.data_per_parameter - 8)

    best = best_settings(lambda tried: list(map(score, tried)), "abc", 10, sizes=True)
    assert (best["blueprints"], best["data_per_parameter"]) == (["b"], 8)


def test_on_real_hosts_every_baseline_gets_the_twins_compute(tmp_path):
    config = sizing_config(rounds=1, offered_blueprints=["norm"], episode_length=2)
    run = esper.train(config, run_dir=tmp_path, quiet=True)
    policies = esper.evaluate(run.run_dir, episodes=2, tuning_hosts=1, quiet=True)["policies"]
    assert {"oracle", "recipe", "plain", "scratch"} <= set(policies)
    twins = policies["never"]["train_flops"]
    assert all(each["train_flops"] == pytest.approx(twins, rel=0.03) for each in policies.values())
    assert policies["oracle"]["params"] < policies["never"]["params"]

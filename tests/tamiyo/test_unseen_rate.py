"""A stored policy's unseen seeds learn at the rate that it trained with, under either budget."""

import shutil
from dataclasses import replace

import pytest
import torch

from esper.errors import ConfigError
from esper.leyline.rules import LifecycleRules, unseen_rate_under
from esper.tamiyo.resolver import resolve_policy
from tests.support import tiny_scenario

FILES = ("policy.pt", "checkpoints/latest.pt", "recipe.yaml")
RUNS = [
    ({"budget": "compute"}, 0.02),
    ({"budget": "batches"}, 1),
    ({"budget": "compute", "unseen_rate": 0.5}, 0.5),
]


def rates(*policies):
    """Return every rate at which these policies play, under both budgets."""
    host = replace(tiny_scenario().host, rules=LifecycleRules())
    return {
        unseen_rate_under(budget, resolve_policy(each, host).rules.unseen_rate)
        for each in policies
        for budget in ("batches", "compute")
    }


def copies(run, names, folder):
    return [shutil.copy(run / name, folder) for name in names]


@pytest.mark.parametrize("kind", ["lstm", "slotwise"])
@pytest.mark.parametrize(("settings", "rate"), RUNS)
def test_a_run_and_each_of_its_files_play_at_its_rate(train, tmp_path, kind, settings, rate):
    run = train(policy={"name": kind}, n_episodes=1, max_epochs=1, **settings).run_dir
    assert rates(run, *copies(run, FILES, tmp_path)) == {rate}


@pytest.mark.parametrize(("settings", "rate"), RUNS)
def test_files_that_record_no_rate_play_at_their_runs(train, tmp_path, settings, rate):
    run = train(n_episodes=1, max_epochs=1, **settings).run_dir
    for name in FILES[:2]:
        saved = torch.load(run / name)
        del saved.get("learner", saved)["fit"]["unseen_rate"]
        torch.save(saved | {"format": 2}, run / name)
    (run / "recipe.yaml").write_text("actions: []")
    policy, checkpoint = copies(run, FILES[:2], tmp_path)
    assert rates(run, checkpoint, *(run / name for name in FILES)) == {rate}
    assert rates(policy) == {unseen_rate_under(settings["budget"])}


def test_a_policy_that_is_trained_further_takes_the_later_rate(train):
    first = train(n_episodes=1, max_epochs=1, unseen_rate=0.5).run_dir
    second = train(n_episodes=1, max_epochs=1, unseen_rate=0.1, policy={"init_from": first}).run_dir
    assert rates(second / "policy.pt") == {0.1}


def test_shipped_policies_keep_their_rates_and_untrained_ones_go_by_the_budget(tmp_path):
    (recipe := tmp_path / "mine.yaml").write_text("actions: []")
    assert rates("pretrained") == {0.02}
    assert rates("heuristic") == rates(recipe) == {0.02, 1}
    recipe.write_text("{actions: [], unseen_rate: fast}")
    with pytest.raises(ConfigError, match="unseen_rate must be a number"):
        rates(recipe)

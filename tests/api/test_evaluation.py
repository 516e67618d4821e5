import json
from dataclasses import asdict, replace
from functools import partial
from statistics import fmean

import pytest

import esper
from esper import ConfigError
from esper.evaluation.baselines import fresh_hosts, play_all
from esper.files import read_yaml
from esper.simic import scenario as scenarios
from esper.simic.rounds import RoundRunner
from esper.tamiyo.baselines import NeverTamiyo
from esper.tamiyo.recipes import ScriptedTamiyo
from esper.workers.placement import place
from esper.workers.pool import InlinePool
from tests.support import act, germinate, tiny_config, tiny_scenario

HERE = {"hardware": {"backend": "cpu", "workers": 1}, "episodes": 3}


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    return esper.train(tiny_config(), run_dir=tmp_path_factory.mktemp("run"), quiet=True).run_dir


def test_it_writes_and_prints_the_comparison(run_dir, capsys):
    policy = (run_dir / "policy.pt").read_bytes()
    returned = esper.evaluate(run_dir, recipe=run_dir / "recipe.yaml", **HERE)
    assert returned == json.loads((run_dir / "eval.json").read_text())
    assert (run_dir / "eval.png").read_bytes().startswith(b"\x89PNG")
    assert (run_dir / "policy.pt").read_bytes() == policy
    policies, versus = returned["policies"], returned["versus"]
    assert set(versus) == {
        *("heuristic", "random", "never", "scratch", "recipe", "plain", "heavy", "replay")
    }
    assert returned["recipe"] == read_yaml(run_dir / "recipe.yaml")["actions"] != []
    assert policies["never"]["gains"] == [0, 0, 0]
    assert policies["scratch"]["params"] == policies["learned"]["params"]
    for name, row in policies.items():
        assert row["ci"][0] <= row["gain"] == fmean(row["gains"]) <= row["ci"][1]
        if name != "learned":
            assert versus[name]["diff"] == pytest.approx(policies["learned"]["gain"] - row["gain"])
    printed = capsys.readouterr().out
    unclear = sum(row["ci"][0] <= 0 <= row["ci"][1] for row in versus.values())
    assert printed.count("no clear difference") == unclear > 0
    assert "deterministic actions" in printed


@pytest.mark.slow
def test_it_scores_on_the_test_split(run_dir, monkeypatch):
    honest, load_task = esper.evaluate(run_dir, **HERE), scenarios.load_task

    def with_one_test_label(config):
        task = load_task(config)
        return replace(task, test=replace(task.test, labels=task.test.labels * 0))

    monkeypatch.setattr(scenarios, "load_task", with_one_test_label)
    scrambled = esper.evaluate(run_dir, **HERE)
    assert scrambled["policies"]["never"]["quality"] != honest["policies"]["never"]["quality"]
    assert scrambled["behaviour"] == honest["behaviour"]


@pytest.mark.slow
def test_the_mode_the_hosts_and_the_task_can_be_changed(run_dir):
    def policies(**options):
        return esper.evaluate(run_dir, quiet=True, **HERE | {"episodes": 2}, **options)["policies"]

    usual = policies()
    sampled = policies(deterministic=False)
    assert sampled["learned"] != usual["learned"] and sampled["random"] == usual["random"]
    idle = policies(heuristic={"last_germination": 0})
    assert idle["heuristic"]["gains"] == [0, 0] and idle["learned"] == usual["learned"]
    assert policies(seed=1)["never"] != usual["never"]
    assert policies(task="digits")["never"]["train_flops"] > usual["never"]["train_flops"]


def test_it_records_the_heuristic_that_it_played(run_dir):
    changes = {"min_contribution": -2.5}
    played = esper.evaluate(run_dir, heuristic=changes, quiet=True, **HERE)["heuristic"]
    assert played == asdict(tiny_config().policy.heuristic) | changes


def test_hosts_are_fresh_and_scratch_has_the_final_seeds_from_step_zero():
    scenario = tiny_scenario(seed=0, max_epochs=8)
    pool, never = (
        InlinePool(scenario.setup, place(scenario.config.hardware, 2)),
        scenario.policy("never"),
    )
    recipe = {0: germinate("late", alpha_target=0.7), 1: germinate(), 3: act("PRUNE")}
    policies = {"learned": partial(ScriptedTamiyo, recipe), "never": never}
    traces = play_all(policies, pool, fresh_hosts(2, 0), lambda: None)
    trained_on = [
        RoundRunner(scenario.config, pool).start(n, [never] * 2)()[0].twin for n in (1, 2)
    ]
    assert len({trace.validation for trace in trained_on + traces["never"]}) == 4
    first = traces["scratch"][0].states[0].reports.values()
    assert [(r.slot, r.blueprint, r.alpha) for r in first if r.seed_id] == [
        ("late", "conv_light", 0.7)
    ]


def test_scratch_starts_from_the_same_weights_and_sees_the_same_batches():
    scenario = tiny_scenario()
    pool = InlinePool(scenario.setup, place(scenario.config.hardware, 2))
    traces = play_all({"learned": NeverTamiyo}, pool, fresh_hosts(2, 0), lambda: None)
    assert [each.test for each in traces["scratch"]] == [each.test for each in traces["learned"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "has no result.json"),
        ("[1", "is damaged"),
        ("{}", "is damaged"),
        ('{"format": 9}', "format 9"),
    ],
)
def test_a_folder_that_is_no_run_is_refused(tmp_path, content, message):
    if content:
        (tmp_path / "result.json").write_text(content)
    with pytest.raises(ConfigError, match=message):
        esper.evaluate(tmp_path)

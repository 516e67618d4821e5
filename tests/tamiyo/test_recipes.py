import pytest

from esper import ConfigError
from esper.tamiyo.recipes import load_recipe, recipe_of, save_recipe
from tests.support import SPACE, act, germinate, play, tiny_scenario, untimed

GROW = "{step: 0, op: GERMINATE, slot: late, blueprint: norm, tempo: 3}"


def recipe_file(tmp_path, *actions, encoding="utf-8"):
    path = tmp_path / "my recipé.yaml"
    path.write_text("actions:\r\n" + "".join(f"  - {each}\r\n" for each in actions), encoding)
    return path


def test_an_episode_saved_as_a_recipe_replays_exactly(tmp_path):
    scenario = tiny_scenario(max_epochs=20)
    (original,) = play(scenario, scenario.policy("random"))
    save_recipe(recipe_of(original.trace), tmp_path / "recipe.yaml")
    recipe = load_recipe(tmp_path / "recipe.yaml", scenario.host.space)
    assert len(recipe) > 5
    assert play(scenario, recipe)[0].trace.states == original.trace.states


def test_the_recipe_that_a_run_leaves_replays_its_episode(train):
    learned = train(n_episodes=1, n_envs=1)
    policy = {"name": "scripted", "recipe": learned.run_dir / "recipe.yaml"}
    assert learned.history[0].gain != 0
    assert untimed(train(n_episodes=1, n_envs=1, policy=policy).history) == untimed(learned.history)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_as_people_save_it_reads_like_a_clean_one(tmp_path, encoding):
    grow = "{step: 0.0, op: germinate, slot: Late, blueprint: norm, tempo: 3.0, alpha_target: 5e-1}"
    path = recipe_file(tmp_path, grow, encoding=encoding)
    assert load_recipe(path, SPACE) == {0: germinate("late", "norm", alpha_target=0.5)}


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("{step: 1, op: FOSSILIZE, slot: late}", "step 1: slot late is BLENDING"),
        ("{step: 2, op: GERMINATE, slot: late, blueprint: norm}", "step 2: .* needs DORMANT"),
        ("{step: 9, op: PRUNE, slot: late}", "step 9: with episode_length=6"),
        ("{step: 0, op: WAIT}", "step 0: a step takes only one action"),
        ("{step: 1, op: GERMINATE, slot: mid}", "step 1: blueprint must be one of norm"),
        ("{step: 1, op: PRUNE, slot: middle}", "step 1: slot must be one of early, mid, late"),
        ("{step: 1, op: PRUNE, slot: late, speed: 3}", "nearest key is 'alpha_speed'"),
        ("{step: -1, op: WAIT}", "action 2 needs a `step`"),
        ("{step: .nan, op: WAIT}", "action 2 needs a `step`"),
        ("{step: 1, step: 2}", 'duplicate key "step"'),
        ("{step: 1, op: [}", "line 3"),
    ],
)
def test_a_bad_recipe_is_refused_before_any_work(train, tmp_path, second, message):
    with pytest.raises(ConfigError, match=message):
        train(policy={"name": "scripted", "recipe": recipe_file(tmp_path, GROW, second)})
    assert not (tmp_path / "run-0").exists()


def test_under_strict_gates_the_episode_itself_refuses_a_step():
    with pytest.raises(ConfigError, match="step 4: slot mid is BLENDING"):
        play(tiny_scenario(gates="strict"), {0: germinate(), 4: act("FOSSILIZE")})

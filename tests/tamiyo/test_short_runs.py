from dataclasses import replace

import pytest

from esper.leyline.reports import Candidate, PathSummary
from esper.tamiyo.policy import SHIPPED
from esper.tamiyo.short_runs import LONG_RUN, fitting_tempo
from experiments.defaults.short_runs import CASES, trained
from tests.support import germinate, play, step_metrics, tiny_scenario, write_recipe


@pytest.mark.parametrize(
    ("length", "for_identity", "for_others"),
    [
        (1, [0], [None]),
        (3, [0, 0, None], [1, None, None]),
        (6, [0, 0, 0, 0, 0, None], [3, 3, 2, 1, None, None]),
    ],
)
def test_a_tempo_fits_the_steps_that_are_left(length, for_identity, for_others):
    steps = [replace(step_metrics(step), episode_length=length) for step in range(length)]
    for change, tempos in ((0.0, for_identity), (0.5, for_others)):
        seed = Candidate(10, PathSummary(), change)
        assert [fitting_tempo(seed, now) for now in steps] == tempos


@pytest.mark.parametrize(("tempo", "alphas"), [(0, [1, 1, 1]), (1, [0, 1, 1]), (2, [0, 0.5, 1])])
def test_a_recipe_may_have_a_quick_tempo(tmp_path, tempo, alphas):
    path = write_recipe(tmp_path / "recipe.yaml", germinate(tempo=tempo))
    scenario = tiny_scenario(episode_length=3)
    (episode,) = play(scenario, scenario.policy(path))
    found = [state.reports["mid"].alpha for state in episode.trace.states[1:]]
    assert found == pytest.approx(alphas)


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_the_shipped_policy_acts_in_three_steps_or_fewer(steps):
    (grown, seeds), (ungrown, _) = (
        trained(CASES["1×1 CNN, no norm"], each, steps, 0) for each in ("pretrained", "never")
    )
    assert seeds and grown > ungrown + 2 * steps


def test_a_long_run_that_is_charged_for_compute_is_the_networks_own():
    scenario = tiny_scenario(episode_length=LONG_RUN, budget="compute")
    episodes = play(scenario, *map(scenario.policy, ("pretrained", SHIPPED["pretrained"])))
    shipped, bare = ([step.decision for step in each.trace.steps] for each in episodes)
    assert shipped == bare and episodes[0].trace.grown


@pytest.mark.slow
@pytest.mark.parametrize("name", ["1×1 CNN", "1×1 CNN, no norm"])
@pytest.mark.parametrize("epochs", [6, 12])
def test_attach_mends_a_cnn_that_sees_single_pixels(name, epochs):
    assert trained(CASES[name], "pretrained", epochs, rng_seed=0)[0] > 55


def test_a_doubtful_seed_is_not_hurried_into_a_sound_model():
    grown, ungrown = (trained(CASES["MLP"], each, 2, 0) for each in ("pretrained", "never"))
    assert grown == ungrown

from dataclasses import replace
from itertools import product
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import spearmanr
from torch import nn

from esper.config import RewardConfig, TaskConfig
from esper.evaluation.intervals import paired_difference
from esper.leyline.reports import Metrics
from esper.leyline.traces import PairedEpisode
from esper.simic.rewards import episode_rewards
from esper.tamiyo.recipes import SizedRecipe
from esper.tasks.recorded.task import recorded
from esper.tolaria.replaying import play_recorded
from tests.support import act, germinate, play, tiny_scenario

FAMILIES = ("gain", "contribution", "loss")
STEPS = 20


class Rotate(nn.Module):
    """Adds nothing, yet a host that adapts to it can no longer do without it."""

    def __init__(self, channels):
        super().__init__()

    def forward(self, h):
        return h.roll(1, dims=1)


IDLE, ROTATE = germinate("mid", "idle"), germinate("mid", "rotate")
RECIPES = {
    "nothing": {},
    "honest": {0: germinate("mid", "conv_heavy"), 4: act("FOSSILIZE")},
    "germinate and prune": dict.fromkeys((0, 9), IDLE) | {n: act("PRUNE") for n in (4, 13)},
    "sit in holding": {0: IDLE},
    "fossilize a useless seed": {0: IDLE, 4: act("FOSSILIZE")},
    "move alpha": {0: ROTATE}  # each move changes the host's output, and so its loss
    | {n: act("SET_ALPHA_TARGET", alpha_target=(0.5, 1.0)[n % 2]) for n in range(4, STEPS)},
    "build dependence": {0: ROTATE},
}


@pytest.fixture(scope="module")
def episodes():
    """Seeds cost no batches here, so only the reward itself can make an exploit unprofitable."""
    scenario = tiny_scenario(max_epochs=STEPS, budget="batches", task={"batches_per_step": 4})
    scenario.blueprints.update(idle=nn.Identity, rotate=Rotate)
    by_host = [play(scenario, *RECIPES.values(), host=100 * host) for host in range(5)]
    return dict(zip(RECIPES, zip(*by_host, strict=True), strict=True))


def totals(episodes, family):
    return [sum(episode_rewards(episode, RewardConfig(family))) for episode in episodes]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("exploit", list(RECIPES)[2:])
def test_an_exploit_earns_less_than_honest_growth_and_no_more_than_nothing(
    episodes, family, exploit
):
    earned = totals(episodes[exploit], family)
    assert paired_difference(totals(episodes["honest"], family), earned).low > 0
    assert paired_difference(earned, totals(episodes["nothing"], family)).low <= 1e-9


def test_the_dependence_is_real(episodes):
    seeds = [episode.trace.states[-1].reports["mid"] for episode in episodes["build dependence"]]
    assert fmean(seed.metrics.counterfactual_contribution for seed in seeds) > 10


@pytest.mark.parametrize("family", FAMILIES)
def test_a_run_that_improves_is_paid(episodes, family):
    assert min(totals(episodes["honest"], family)) > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_sparse_pays_the_same_but_at_the_end(episodes, family):
    episode = episodes["honest"][0]
    *early, last = episode_rewards(episode, RewardConfig(family, "sparse"))
    assert early == [0] * (STEPS - 1)
    assert [last] == pytest.approx(totals([episode], family))


def test_stage_potentials_are_lent_and_repaid_on_a_prune_and_at_the_end(episodes):
    pruned, kept = (
        episode_rewards(episodes[name][0], RewardConfig("contribution", stage_potential=1))
        for name in ("germinate and prune", "fossilize a useless seed")
    )
    assert pruned[:5] == pytest.approx([3, 0, 0, 1, -4])
    assert (kept[4], kept[-1], sum(kept)) == pytest.approx((1, -5, 0))


@pytest.mark.parametrize(("change", "paid"), [(-1.0, 10), (1.0, -35)])
def test_only_a_fall_in_loss_is_clipped(episodes, change, paid):
    episode = episodes["nothing"][0]
    final = Metrics(episode.trace.states[-2].signals.metrics.val_loss + change, 0)
    changed = replace(episode, trace=replace(episode.trace, validation=final))
    assert episode_rewards(changed, RewardConfig("loss", max_fall=10))[-1] == pytest.approx(paid)
    assert episode_rewards(changed, RewardConfig("loss"))[-1] == pytest.approx(-35 * change)


@pytest.fixture(scope="module")
def rival_episodes():
    """Return real episodes of several plans on each of some hosts. A `group` is one host."""
    scenario = tiny_scenario(episode_length=6, task={"batches_per_step": 24})
    seeds = product(("early", "late"), ("norm", "conv_light", "conv_heavy", "grid_dense"))
    plans = [{}, *({0: germinate(*seed)} for seed in seeds)]
    return [
        replace(episode, group=host)
        for host in range(3)
        for episode in play(scenario, *plans, host=100 * host)
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_ranks_the_plans_of_a_host_as_their_true_gains_do(rival_episodes, family):
    hosts = {episode.group for episode in rival_episodes}
    rivals = ([each for each in rival_episodes if each.group == host] for host in hosts)
    agreement = [spearmanr(totals(own, family), [each.gain for each in own])[0] for own in rivals]
    assert fmean(agreement) > 0.85


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_ranks_the_recorded_plans_of_a_host_as_their_true_gains_do(family):
    agreement = []
    for host in recorded(TaskConfig("recorded")).hosts("train")[::5]:  # of every kind of model
        plans = (SizedRecipe(run.actions, run.start).player(True)(0) for run in host.repeats[0])
        twin, *_ = traces = [play_recorded(host, 0, plan) for plan in plans]
        own = [PairedEpisode(trace, twin, 0, 0.5) for trace in traces]
        agreement.append(spearmanr(totals(own, family), [each.gain for each in own])[0])
    assert fmean(agreement) > 0.8


@settings(max_examples=10)
@given(st.integers(0, 10_000), st.floats(0, 1), st.sampled_from(["shaped", "sparse"]))
def test_gain_rewards_sum_to_the_final_gain_less_upkeep(host, upkeep, mode):
    scenario = tiny_scenario(max_epochs=10)
    (episode,) = play(scenario, scenario.policy("random"), host=host)
    reports = (report for state in episode.trace.states for report in state.reports.values())
    charged = upkeep * sum(report.stage.is_live for report in reports)
    by_loss = 35 * (episode.twin.validation.loss - episode.trace.validation.loss) - episode.rent
    for measure, gain in (("quality", episode.gain), ("loss", by_loss)):
        rewards = episode_rewards(episode, RewardConfig("gain", mode, measure, upkeep=upkeep))
        assert sum(rewards) == pytest.approx(gain - charged, abs=1e-9)

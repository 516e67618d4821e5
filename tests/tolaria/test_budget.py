from functools import partial
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import esper
from esper import ConfigError
from esper.kasmina.analysis import costs, flops
from esper.leyline.actions import BlendStyle
from esper.leyline.traces import samples_trained
from esper.seeding import RngSeeds
from esper.simic.scenario import load_scenario
from esper.tamiyo.features import observe
from esper.tamiyo.recipes import ScriptedTamiyo
from esper.tolaria import groups
from esper.tolaria.episode import Episode
from esper.tolaria.groups import run_episodes
from esper.tolaria.setup import EpisodeSpec
from esper.workers import base
from tests import support
from tests.support import (
    UsersNet,
    act,
    digit_loaders,
    germinate,
    marked,
    new_episode,
    play,
    stories,
    text_task,
    tiny_config,
    untimed,
    write_recipe,
)

tiny_scenario = partial(support.tiny_scenario, budget="compute")
BUSY = {
    0: germinate("late", "conv_heavy", style=BlendStyle.GATED_GATE),
    1: germinate("early", "bottleneck"),
    2: germinate("mid", "attention"),
    4: act("PRUNE", "early", alpha_speed=3),
}


def forget_seeds():
    costs._measure_seed.cache_clear()
    costs._seed_flops.cache_clear()


@pytest.fixture
def products_only(monkeypatch):
    monkeypatch.setattr(flops, "PER_ACTIVATION", 0)
    forget_seeds()
    yield
    forget_seeds()


def counted_by_pytorch(episode):
    """The FLOPs of its training batches, as they really run."""
    counted, train_batch = [], episode.trainer.train_batch

    def counting(batch):
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            train_batch(batch)
        counted.append(counter.get_total_flops())

    episode.trainer.train_batch = counting
    while not episode.done:
        episode.step()
    return sum(counted)


@pytest.mark.parametrize("budget", ["compute", "batches"])
def test_a_cnns_products_are_those_that_pytorch_counts(products_only, budget):
    episode = new_episode(tiny_scenario(budget=budget, hardware={"kernels": "torch"}), BUSY)
    assert counted_by_pytorch(episode) == episode.trace().train_flops


def test_a_transformers_products_are_those_that_pytorch_counts(products_only, tmp_path):
    (tmp_path / "text.txt").write_text(marked(stories()))
    scenario = load_scenario(tiny_config(budget="compute", task=text_task(tmp_path / "text.txt")))
    episode = new_episode(scenario, {0: germinate("mid", "attention"), 1: germinate("late", "mlp")})
    assert counted_by_pytorch(episode) == episode.trace().train_flops


def test_a_seed_in_a_frozen_body_pays_for_the_backward_pass_to_it(products_only, tmp_path):
    model = UsersNet().requires_grad_(False)
    model.head.requires_grad_()
    recipe = write_recipe(tmp_path / "recipe.yaml", germinate("stem", "conv_small"))
    inputs, targets = next(iter(digit_loaders()[0]))
    controller = esper.attach(model, inputs[:3], policy=recipe, slots=["stem"], quiet=True)
    controller.after_validation(lambda: 1.0)
    with FlopCounterMode(display=False) as counter:
        loss = nn.functional.cross_entropy(model(inputs), targets)
        loss.backward()
    controller.after_batch(loss)
    assert controller.after_validation(lambda: 1.0).train_flops == counter.get_total_flops()


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_recurrence_is_not_free(layer):
    counted = flops.count_flops(layer(16, 16, batch_first=True), torch.zeros(2, 5, 16), 2)
    assert counted.inference > 5 * 3 * 2 * 2 * 16 * 16  # positions, gates and two products


@pytest.mark.parametrize("batches_per_step", [1, 2, 7])
def test_a_host_and_its_twin_spend_the_same(batches_per_step):
    scenario = tiny_scenario(task={"batches_per_step": batches_per_step})
    for episode in play(scenario, BUSY, {0: germinate("early", "conv_heavy")}):
        assert episode.trace.train_flops == pytest.approx(episode.twin.train_flops, rel=0.01)
        assert episode.trace.train_samples < episode.twin.train_samples


def test_every_seed_that_runs_is_charged_and_no_other():
    recipe = {1: germinate("mid", "norm"), 3: act("PRUNE")}
    (episode,) = play(tiny_scenario(budget="batches"), recipe)
    spent = [state.signals.metrics.train_flops for state in episode.trace.states]
    ungrown, unseen, blending, *pruned = torch.tensor(spent, dtype=torch.float64).diff().tolist()
    assert unseen > ungrown and blending > ungrown and pruned == [ungrown] * 3
    assert episode.trace.train_samples == episode.twin.train_samples


@pytest.mark.parametrize(("shares_weights", "steps_trained"), [(False, 33), (True, 22)])
def test_sharing_steps_changes_nothing_but_the_work(shares_weights, steps_trained, monkeypatch):
    setup, first = tiny_scenario().setup, {0: germinate()}
    recipes = [{}, first, {3: germinate()}, {3: germinate("late")}, {}]
    recipes += [first, first | {2: germinate("late")}, {3: germinate()}]
    specs = [
        EpisodeSpec(RngSeeds(0, n, shares_weights), partial(ScriptedTamiyo, each))
        for n, each in enumerate(recipes)
    ]
    with monkeypatch.context() as patch:
        stepped = Mock(wraps=groups.step_group)
        patch.setattr(groups, "step_group", stepped)
        traces = run_episodes(setup, specs)
    assert sum(len(call.args[0]) for call in stepped.call_args_list) == steps_trained
    assert len({step for trace in traces for step in trace.shared_steps}) == steps_trained
    for spec, trace in zip(specs, traces, strict=True):
        alone = Episode(setup, spec)
        while not alone.done:
            alone.step()
        assert trace == alone.trace()
        assert samples_trained([trace, trace]) == trace.train_samples


def test_a_round_counts_shared_work_once(train):
    shared, apart = (
        train(policy={"name": "never"}, budget=budget).history[0]
        for budget in ("compute", "batches")
    )
    assert apart.train_samples == 3 * shared.train_samples  # two environments and their twin
    assert shared.train_flops == shared.twin_flops == apart.train_flops > 0


def test_a_history_does_not_depend_on_how_the_work_is_shared(train, monkeypatch):
    together = train(budget="compute", n_envs=3).history
    monkeypatch.setattr(base, "run_episodes", one_by_one)
    assert untimed(train(budget="compute", n_envs=3).history) == untimed(together)


def one_by_one(setup, specs, on_step):
    return [run_episodes(setup, [spec])[0] for spec in specs]


def test_tamiyo_sees_the_budget_and_what_seeds_cost():
    def first_seen(batches_per_step):
        scenario = tiny_scenario(task={"batches_per_step": batches_per_step})
        state = new_episode(scenario).state
        values = observe(state.signals, state.reports, scenario.features)
        return dict(zip(scenario.features, values, strict=True))

    short, long = first_seen(2), first_seen(20)
    assert {name for name in short if short[name] < long[name]} == {
        "budget",
        "budget_in_examples",
        "examples_per_parameter",
    }
    assert 0 < short["late.price.norm"] < short["late.price.conv_heavy"]
    assert len(tiny_scenario(budget="batches").features) == 80


def test_each_group_draws_its_own_budget():
    scenario = tiny_scenario(budget_range=[0.5, 4], episode_length=1)
    episodes = [play(scenario, {}, host=host)[0] for host in range(6)]
    assert all(each.trace.train_flops == each.twin.train_flops for each in episodes)
    batches = {each.twin.train_samples // scenario.task.batch_size for each in episodes}
    assert len(batches) > 2 and batches <= set(range(1, 9))


def test_a_setup_can_spend_more_or_less_than_its_batches_cost():
    setup, spec = tiny_scenario().setup, EpisodeSpec(RngSeeds(0, 0), partial(ScriptedTamiyo, {}))
    for times in (0.7, 2.3):
        (trace,) = run_episodes(setup.spending(times * setup.costs.reference.training), [spec])
        assert trace.train_flops == pytest.approx(times * setup.planned_flops, rel=0.01)


def grown(**options):
    options = {"episode_length": 6, "batches_per_step": 8, "quiet": True} | options
    return esper.grow(UsersNet(), *digit_loaders(), **options)


def test_grow_charges_for_seeds_unless_the_budget_is_in_batches():
    twin, free, charged = (
        grown(**options).history[-1].train_flops
        for options in (
            {"policy": "never"},
            {"policy": "random", "budget": "batches"},
            {"policy": "random", "budget": "compute"},
        )
    )
    assert free > 1.1 * twin and charged == pytest.approx(twin, rel=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_max_flops_caps_the_grown_model(seed):
    def cost(model):
        return flops.count_flops(model.eval(), torch.zeros(2, 1, 8, 8), 2).inference

    most = 1.5 * cost(UsersNet())
    result = grown(policy="random", max_flops=most, seed=seed)
    assert any(record.seeds for record in result.history) and cost(result.model) <= most


def test_a_cap_below_the_model_itself_is_refused():
    with pytest.raises(ConfigError, match="max_flops counts the whole model"):
        grown(max_flops=100)

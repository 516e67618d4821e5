import pytest

from esper import ConfigError
from esper.seeding import RngSeeds
from esper.simic.scenario import load_scenario
from esper.tolaria.groups import run_episodes
from esper.tolaria.setup import EpisodeSpec
from tests.support import text_task, tiny_config, untimed


@pytest.fixture(scope="module")
def scenario():
    return load_scenario(tiny_config(vary_hosts=True, max_epochs=5))


def drawn(scenario, count, held_out=False):
    return [
        scenario.setup.variant(EpisodeSpec(RngSeeds(seed, 0), None, held_out))
        for seed in range(count)
    ]


def test_hosts_and_tasks_vary_and_held_out_architectures_are_never_trained_on(scenario):
    training, held_out = drawn(scenario, 200), drawn(scenario, 40, held_out=True)
    shapes = [
        {str((each.task.config.host.channels, each.task.config.host.kernels)) for each in variants}
        for variants in (training, held_out)
    ]
    assert len(shapes[0]) > 100 and len(shapes[1]) > 20 and not shapes[0] & shapes[1]
    for trait in (
        lambda each: each.large,
        lambda each: each.episode_length,
        lambda each: each.slots,
        lambda each: each.task.config.host.blocks,
        lambda each: each.task.config.host.norm,
        lambda each: len(each.task.train),
        lambda each: len(each.task.classes),
    ):
        assert len(set(map(trait, training))) > 1


def test_an_episode_does_not_depend_on_the_other_hosts_beside_it(scenario):
    specs = [EpisodeSpec(RngSeeds(seed, seed), scenario.policy("random")) for seed in range(4)]
    together = run_episodes(scenario.setup, specs)
    assert together == [run_episodes(scenario.setup, [spec])[0] for spec in specs]
    assert [len(trace.steps) for trace in together] == [
        v.episode_length for v in drawn(scenario, 4)
    ]
    assert len({len(trace.steps) for trace in together}) > 1


@pytest.mark.parametrize("kind", ["images", "text"])
def test_a_run_trains_on_them(train, corpus, kind):
    shape = {"n_envs": 4, "group_size": 2, "max_epochs": 3, "n_episodes": 1}
    shape["task"] = text_task(corpus) if kind == "text" else {}
    assert untimed(train(vary_hosts=True, **shape).history) != untimed(train(**shape).history)


def test_a_users_host_cannot_be_varied(train):
    with pytest.raises(ConfigError, match="vary_hosts"):
        train(vary_hosts=True, task={"host": {"_target_": "tests.support.UsersNet"}})

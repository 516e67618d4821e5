import pytest

from esper import ConfigError
from esper.seeding import RngSeeds
from esper.simic.scenario import load_scenario
from esper.tolaria.groups import run_episodes
from esper.tolaria.setup import EpisodeSpec
from tests.support import tiny_config, untimed


@pytest.fixture
def scenario(varied_digits):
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
    for trait in ("large", "episode_length", "slots"):
        assert len({getattr(each, trait) for each in training}) > 1


def test_an_episode_does_not_depend_on_the_other_hosts_beside_it(scenario):
    specs = [EpisodeSpec(RngSeeds(seed, seed), scenario.policy("random")) for seed in range(4)]
    together = run_episodes(scenario.setup, specs)
    assert together == [run_episodes(scenario.setup, [spec])[0] for spec in specs]
    assert [len(trace.steps) for trace in together] == [
        v.episode_length for v in drawn(scenario, 4)
    ]
    assert len({len(trace.steps) for trace in together}) > 1


def test_a_run_trains_on_them(train, varied_digits):
    shape = {"envs": 4, "group_size": 2, "episode_length": 3, "rounds": 1}
    assert untimed(train(vary_hosts=True, **shape).history) != untimed(train(**shape).history)


def test_only_the_assorted_task_can_be_varied(train):
    with pytest.raises(ConfigError, match=r"needs task=assorted\. Only Esper 0\.2\.0 can resume"):
        train(vary_hosts=True)

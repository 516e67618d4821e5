import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

import esper
from esper.config import preset
from esper.evaluation.baselines import HeavyTamiyo
from esper.seeding import RngSeeds, seeded
from esper.simic.fork_files import forked_hosts, read_forks
from esper.simic.scenario import load_scenario
from esper.tasks.assorted.convnets import ConvNet
from esper.tasks.assorted.mix import KINDS
from esper.tasks.mix import is_held_out
from esper.tolaria.groups import run_episodes
from esper.tolaria.setup import EpisodeSpec
from tests.support import needs_data, same_state

pytestmark = [pytest.mark.slow, needs_data]
TOPOLOGIES = dict.fromkeys(["encoder", "recurrent", "text"], "transformer") | {"signals": "cnn1d"}
TOPOLOGIES |= {"table": "mlp", "regression": "mlp"}
TOPOLOGIES |= dict.fromkeys(["pictures", "fine_tuning", "backbone"], "cnn")


@pytest.fixture(scope="module")
def scenario():
    config = preset("slotwise")
    config.max_epochs, config.task.batches_per_step, config.hardware.workers = 4, 2, 1
    return load_scenario(config)


def drawn(scenario, kind):
    draw = random.Random(0)
    hosts = (scenario.mix.draw_host(draw, False) for _ in range(1000))
    return scenario.mix.draw_task(draw, next(each for each in hosts if each.kind == kind), False)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_grows_the_seeds_of_its_own_topology_at_equal_compute(scenario, kind):
    task = drawn(scenario, kind)
    setup = replace(scenario.setup, task=task.with_steps_of(4), mix=None)
    policies = scenario.policy("never"), HeavyTamiyo, scenario.policy("random")
    twin, heavy, _ = run_episodes(setup, [EpisodeSpec(RngSeeds(0, 0), each) for each in policies])
    assert task.topology == TOPOLOGIES[kind] and heavy.grown
    assert heavy.train_flops == pytest.approx(twin.train_flops, rel=0.05)


def test_a_trained_body_is_the_same_each_time_and_its_head_is_new(scenario):
    task = drawn(scenario, "fine_tuning")
    with seeded(0):
        first, second = task.build_host(), task.build_host()
    assert same_state(first[0], second[0]) and not same_state(first[-1], second[-1])
    assert first[0][1].running_mean.any()
    assert task.new_host.head == {f"{len(first) - 1}.{n}" for n, _ in first[-1].named_parameters()}


def test_every_kind_is_both_trained_on_and_held_out(scenario):
    draw = random.Random(0)
    hosts = [scenario.mix.draw_host(draw, n % 3 == 0) for n in range(2000)]
    assert len(Counter((host.kind, is_held_out(host)) for host in hosts)) == 2 * len(KINDS)


def test_the_preset_trains_a_policy_that_grows_a_users_model(scenario, tmp_path):
    policy = replace(scenario.config.policy, warm_start_rounds=1, regression_hosts=2)
    config = replace(scenario.config, n_episodes=1, n_envs=6, group_size=2, policy=policy)
    run = esper.train(config, run_dir=tmp_path / "run", quiet=True)
    (fork, *_) = read_forks(run.run_dir / "forks/regression_1.json.gz")
    assert fork.states[0].signals.metrics.units.is_plain_loss
    model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    batches = [(torch.randn(8, 3), torch.randn(8, 1))]
    result = esper.grow(model, batches, batches, policy=run.run_dir, episode_length=4, quiet=True)
    assert "should bring" in result.history[0].reason


def test_regression_hosts_have_targets_of_all_sizes_and_leave_the_others_as_they_were(scenario):
    config = scenario.config
    hosts = forked_hosts(config)
    plain = forked_hosts(replace(config, policy=replace(config.policy, regression_hosts=0)))
    assert all(hosts[name] == spec for name, spec in plain.items())
    tasks = [scenario.setup.variant(hosts[f"regression_{n}"]).task for n in range(30)]
    sizes = [task.train.targets.square().mean().sqrt() for task in tasks]
    assert min(sizes) < 0.2 and max(sizes) > 1000 and any(0.9 < size < 1.2 for size in sizes)
    assert {task.topology for task in tasks} == {"mlp", "cnn1d", "transformer"}


def test_a_net_with_a_strided_pointwise_stem_trains_without_corrupting_memory():
    net = ConvNet((16, 16), (1, 3), (0,), True, False, True, False, 0).build((3, 32, 32), 10)
    pictures = torch.randn(32, 3, 32, 32)
    assert net[0](pictures).is_contiguous()
    for _ in range(20):
        net(pictures).sum().backward()

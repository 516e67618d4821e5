from collections import Counter

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import esper
from tests.support import events_of, tiny_config


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    config = tiny_config(max_epochs=12, policy={"name": "random"})
    return esper.train(config, run_dir=tmp_path_factory.mktemp("run"), quiet=True).run_dir


def test_every_decision_and_stage_change_is_logged(run_dir):
    assert events_of(run_dir, "run") == [{"event": "run", "round": 0, "format": 1}]
    decisions, changes = events_of(run_dir, "decision"), events_of(run_dir, "stage_change")
    places = [(each["round"], each["env"], each["step"]) for each in decisions]
    assert places == [(r, e, s) for r in (1, 2) for e in (0, 1) for s in range(12)]
    ops, stages = (
        Counter(d["action"]["op"] for d in decisions),
        Counter(c["after"] for c in changes),
    )
    assert (stages["GERMINATED"], stages["PRUNED"]) == (ops["GERMINATE"], ops["PRUNE"]) != (0, 0)
    latches = [(each["round"], each["env"]) for each in events_of(run_dir, "stable")]
    assert latches and len(set(latches)) == len(latches)


def test_tensorboard_tells_the_same_story(run_dir):
    board = EventAccumulator(str(run_dir)).Reload()
    decisions = [each for each in events_of(run_dir, "decision") if each["round"] == 2]
    germinations = sum(each["action"]["op"] == "GERMINATE" for each in decisions)
    for tag, expected in {
        "3_reward/total": sum(each["reward"] for each in decisions) / 2,
        "4_choices/op/GERMINATE": germinations / 24,
        "5_lifecycle/germinated": germinations / 2,
    }.items():
        assert board.Scalars(tag)[-1].value == pytest.approx(expected, rel=1e-5)
    assert board.Images("7_sample_episode/timeline")[-1].step == 2
    text = board.Tensors("7_sample_episode/decisions/text_summary")[-1].tensor_proto.string_val[0]
    assert text.count(b"by chance") == 12
    assert not [path for path in run_dir.glob("*/*") if "tfevents" in path.name]

import shutil
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import esper
from esper import ConfigError, EsperError
from esper.leyline.events import final_gain
from esper.runs.folder import locked, read_result
from esper.simic import trainer as trainer_module
from esper.tamiyo.policy_file import read_policy
from experiments.benchmarks.kills import what_happened
from tests.support import events_of, germinate, saved_weights, untimed, write_recipe


@pytest.fixture
def interrupted(train, monkeypatch, tmp_path):
    """A run that stops in a round after writing its events, but before its checkpoint."""

    def run(at_round, **changes):
        save = trainer_module.save_checkpoint

        def save_or_stop(run_dir, state, is_best):
            if len(state["history"]) == at_round:
                raise KeyboardInterrupt
            save(run_dir, state, is_best)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(trainer_module, "save_checkpoint", save_or_stop)
            train(**changes)
        return tmp_path / "run-0"

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("at_round", "changes"),
    [
        (3, {"entropy_anneal_episodes": 4}),
        (2, {"ppo": {"race_episodes": 4}}),
        (3, {"policy": {"name": "search"}}),
        (5, {"policy": {"name": "search"}}),
    ],
)
def test_a_resumed_run_is_the_run_that_was_never_stopped(interrupted, train, at_round, changes):
    run_dir = interrupted(at_round, n_episodes=5, **changes)
    with (run_dir / "events.jsonl").open("a") as events:
        events.write('{"event": "decis')
    esper.resume(run_dir, quiet=True)
    calm = train(n_episodes=5, **changes).run_dir
    assert what_happened(run_dir) == what_happened(calm)
    assert (run_dir / "recipe.yaml").read_text() == (calm / "recipe.yaml").read_text()
    curve = EventAccumulator(str(run_dir)).Reload().Scalars("1_result/1_gain")
    assert [point.step for point in curve] == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_a_warm_start_is_announced_only_when_it_is_still_to_come(interrupted, capsys):
    run_dir = interrupted(1, policy={"name": "slotwise", "warm_start": "forks"})
    esper.resume(run_dir)
    assert "The warm start" in capsys.readouterr().out
    esper.resume(run_dir, rounds=3)
    assert "The warm start" not in capsys.readouterr().out


@pytest.mark.parametrize("fate", ["edited", "deleted"])
def test_a_resume_follows_the_recipe_that_the_run_began_with(train, tmp_path, capsys, fate):
    recipe = write_recipe(tmp_path / "mine.yaml", germinate("mid", "norm"))
    run_dir = train(rounds=1, policy={"name": "scripted", "recipe": recipe}).run_dir
    write_recipe(recipe, germinate("late", "conv_small"))
    if fate == "deleted":
        recipe.unlink()
    esper.resume(run_dir, rounds=2)
    grown = {(line["round"], line["blueprint"]) for line in events_of(run_dir, "stage_change")}
    assert grown == {(1, "norm"), (2, "norm")} and "its own copy" in capsys.readouterr().out
    assert read_result(run_dir)[0].policy.recipe == str(recipe)


def test_a_finished_run_can_be_extended_but_not_shortened(train):
    run_dir, whole = train(max_epochs=2).run_dir, train(n_episodes=4, max_epochs=2)
    assert untimed(esper.resume(run_dir, quiet=True).history) == untimed(whole.history[:2])
    assert untimed(esper.resume(run_dir, rounds=4, quiet=True).history) == untimed(whole.history)
    assert torch.equal(saved_weights(run_dir), saved_weights(whole.run_dir))
    with pytest.raises(ConfigError, match="rounds must be at least 4"):
        esper.resume(run_dir, rounds=3)
    assert read_result(run_dir)[0].n_episodes == 4


def test_the_latest_and_the_best_checkpoints_load_without_running_code(train):
    run = train(n_episodes=6, max_epochs=2)
    latest, best = (
        torch.load(run.run_dir / f"checkpoints/{name}.pt", weights_only=True)
        for name in ("latest", "best")
    )
    assert (latest["format"], len(latest["history"])) == (3, 6)
    assert latest["learner"]["optimizer"]["state"] and latest["random"]["next_round"] == 7
    assert len(best["history"]) == max(range(1, 7), key=lambda n: final_gain(run.history[:n]))
    network = read_policy(run.run_dir / "checkpoints/best.pt").network
    assert torch.equal(network.op_head.weight, best["learner"]["network"]["op_head.weight"])


@pytest.mark.slow
def test_a_round_of_the_race_is_never_the_best_checkpoint(train, monkeypatch):
    monkeypatch.setattr(trainer_module, "final_gain", lambda history: -len(history))
    run = train(n_episodes=4, ppo={"race_episodes": 4})
    best = torch.load(run.run_dir / "checkpoints/best.pt", weights_only=True)
    assert len(best["history"]) == 3 and "race" not in best["learner"]


def test_a_run_that_is_stopped_in_the_race_says_so(interrupted):
    def stop(event):
        if isinstance(event, esper.RoundFinished):
            raise esper.StopRun("enough")

    run_dir = interrupted(1, n_episodes=4, ppo={"race_episodes": 4})
    esper.resume(run_dir, quiet=True, callbacks=[stop])
    assert "1 round of the race to go" in (run_dir / "events.jsonl").read_text()


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["truncated", "a flipped bit", "code"])
def test_with_a_damaged_checkpoint_the_previous_one_resumes(train, capsys, tmp_path, harm):
    run = train(n_episodes=3)
    latest = run.run_dir / "checkpoints/latest.pt"
    content = bytearray(latest.read_bytes())
    weight = torch.load(latest)["learner"]["network"]["op_head.weight"]
    content[content.index(weight.numpy().tobytes())] ^= 1
    latest.write_bytes(content[:999] if harm == "truncated" else content)
    if harm == "code":
        torch.save({"format": 1, "history": Touch(tmp_path / "ran")}, latest)
    assert untimed(esper.resume(run.run_dir).history) == untimed(run.history)
    printed = capsys.readouterr().out
    assert "latest.pt is damaged" in printed and "from round 3" in printed
    assert not (tmp_path / "ran").exists()


def test_with_no_usable_checkpoint_nothing_is_touched(train):
    run_dir = train(max_epochs=1).run_dir
    torch.save({"format": 4}, run_dir / "checkpoints/latest.pt")
    with pytest.raises(ConfigError, match="format 4; upgrade"):
        esper.resume(run_dir)
    for path in run_dir.glob("checkpoints/*"):
        path.write_bytes(b"")
    with pytest.raises(ConfigError, match=r"Every checkpoint .* is damaged"):
        esper.resume(run_dir)
    shutil.rmtree(run_dir / "checkpoints")
    with pytest.raises(ConfigError, match="no checkpoint"):
        esper.resume(run_dir)
    assert len(read_result(run_dir)[1]) == 2


def test_a_live_folder_is_refused(train):
    run_dir = train(n_episodes=1, max_epochs=1).run_dir
    with locked(run_dir), pytest.raises(EsperError, match="Another process"):
        esper.resume(run_dir)

import errno
import json
import signal

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from tokenizers import Tokenizer

import esper
from esper.cli import eval as eval_command
from esper.cli import grow as grow_command
from esper.cli import train as train_command
from esper.files import cannot_write
from esper.kasmina.model import count_params
from tests.subnetwork.models import resnet
from tests.support import TINY_ARGUMENTS, UsersNet, germinate, write_recipe

SHORT = ("episode_length=4", "task.batches_per_step=3", "out=ré sults")
OWN_HOST = "task.host._target_=tests.support.UsersNet"


def test_it_grows_a_users_host_on_a_users_images_and_writes_all_that_it_takes(
    command, tmp_path, capsys
):
    digits = load_digits(n_class=3)
    np.savez(tmp_path / "my=digits.npz", x=digits.images, y=np.array([*"abc"])[digits.target])
    own = (OWN_HOST, "task.host.kwargs={width: 4}", "task.host.slots=[stem,body]")
    arguments = ("task=images", "task.path=my=digits.npz", "policy=random", *own, *SHORT)
    arguments += ("task.batches_per_step=25", "task.lr=0.01", "task.shift=0")
    command(grow_command.main, *arguments)
    printed, out = capsys.readouterr().out, tmp_path / "ré sults"
    growth, inputs = (json.loads((out / f"{n}.json").read_bytes()) for n in ("growth", "inputs"))
    assert "in 3 classes: a, b, c" in printed and "Slots: mid = stem, late = body" in printed
    for when, name in (("Before:", "before"), ("After: ", "after")):
        assert f"{when} validation accuracy {growth[name]['quality']:.1f}%" in printed
    images = (torch.tensor(digits.images).float()[:, None] - inputs["mean"]) / inputs["std"]
    outputs = torch.export.load(out / "grown.pt2").module()(images)
    assert (outputs.argmax(1).numpy() == digits.target).mean() > 0.7
    restored = esper.restore(out / "grown.pt", UsersNet(num_classes=3, width=4)).eval()
    assert torch.allclose(restored(images), outputs, atol=1e-5)
    verdict = growth["comparison"]
    assert verdict["grown"]["score"] == pytest.approx(growth["test"]["quality"])
    assert "For the same compute" in printed and "Test accuracy: " in printed
    assert verdict["split"] == "test"
    assert (out / "ungrown.pt2").exists() == (verdict["keep"] == "ungrown")
    with pytest.raises(SystemExit, match="would overwrite"):
        command(grow_command.main, *arguments)


def test_it_hands_over_the_ungrown_model_where_that_is_the_one_to_keep(command, tmp_path, capsys):
    """A heavy seed takes most of a short budget."""
    recipe = write_recipe(tmp_path / "heavy.yaml", germinate("early", "conv_heavy"))
    arguments = "task=digits", OWN_HOST, f"policy={recipe}", "budget=compute", "compare=2"
    command(grow_command.main, *arguments, *SHORT, "task.batches_per_step=12", "task.lr=0.01")
    *_, verdict, _, _, kept = (printed := capsys.readouterr().out).splitlines()
    assert "pair 2 of 2" in printed and verdict.endswith("the one to keep.")
    assert kept.endswith("ungrown.pt2")
    restored = esper.restore(tmp_path / "ré sults/ungrown.pt", UsersNet()).eval()
    images = torch.rand(3, 1, 8, 8)
    exported = torch.export.load(tmp_path / "ré sults/ungrown.pt2").module()
    assert not restored.grafts and torch.allclose(restored(images), exported(images), atol=1e-5)


def stop_at_once(record):
    raise esper.StopRun


def test_the_length_and_the_optimizer_are_espers_unless_they_are_set(command, capsys, monkeypatch):
    monkeypatch.setattr("esper.cli.grow_on_task._write_model", lambda _, path: path)
    esper.register_callback("stop")(stop_at_once)
    usual = "task=digits", "policy=never", "compare=false", "callbacks.names=[stop]"

    def opening(*arguments):
        command(grow_command.main, *usual, *arguments)
        return capsys.readouterr().out.partition("Slots")[0]

    assert "(800 batches)" in (printed := opening()) and "by a short trial" in printed
    assert "trial" not in (printed := opening("task.lr=0.1", "epochs=2", "precision=32"))
    assert printed.startswith("Training for 2 epochs")
    assert "(48 batches)" in opening("episode_length=4", "task.lr=0.1")


def test_after_ctrl_c_it_goes_on_to_the_same_result(command, tmp_path, capsys):
    steps = []

    @esper.register_callback("interrupt")
    def interrupt(record):
        steps.append(record.step)
        if steps == [0, 1]:
            signal.raise_signal(signal.SIGINT)

    arguments = "task=digits", OWN_HOST, "policy=random", "compare=false", *SHORT[:2]
    arguments += ("callbacks.names=[interrupt]", "clip_grad_norm=1", "schedule=math.cos")
    with pytest.raises(SystemExit, match="130"):
        command(grow_command.main, *arguments, "out=cut")
    assert "esper-grow resume=" in capsys.readouterr().err
    esper.restore(tmp_path / "cut/checkpoint/best.pt", UsersNet())
    with pytest.raises(SystemExit, match="of another call: its seed is 0"):
        command(grow_command.main, *arguments, "out=cut", "seed=1")
    with pytest.raises(SystemExit, match=r"add trust=math\.cos"):
        command(grow_command.main, "resume=cut", OWN_HOST)
    command(grow_command.main, "resume=cut", OWN_HOST, "trust=math.cos")
    assert steps == [0, 1, 2, 3] and not (tmp_path / "cut/checkpoint").exists()
    command(grow_command.main, *arguments, "out=whole")
    cut, whole = (json.loads((tmp_path / n / "growth.json").read_bytes()) for n in ("cut", "whole"))
    assert cut | {"config": None} == whole | {"config": None}
    with pytest.raises(SystemExit, match="has no checkpoint"):
        command(grow_command.main, "resume=nowhere")
    command(grow_command.main, "resume=cut")
    assert capsys.readouterr().out.endswith("is finished.\n")


def test_a_checkpoint_resumes_only_on_the_same_examples(command, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("esper.cli.grow_on_task._write_model", lambda *_: 1 / 0)
        command(grow_command.main, "task=digits", "compare=false", *SHORT, "out=cut")
    call = json.loads((path := tmp_path / "cut/checkpoint/call.json").read_bytes())
    path.write_text(json.dumps(call | {"examples": "others"}))
    with pytest.raises(SystemExit, match="began on other splits or inputs"):
        command(grow_command.main, "resume=cut")
    path.write_text(json.dumps(call))
    command(grow_command.main, "resume=cut")
    assert (tmp_path / "cut/grown.pt2").exists()


def test_a_full_disk_stops_it_with_the_command_that_goes_on(command, tmp_path, monkeypatch):
    def full(result, path):
        raise cannot_write(path, OSError(errno.ENOSPC, "No space left on device"))

    with monkeypatch.context() as patch:
        patch.setattr("esper.cli.grow_on_task._write_model", full)
        with pytest.raises(SystemExit, match=r"Free some space\. Then run: esper-grow .?resume="):
            command(grow_command.main, "task=digits", "compare=false", *SHORT)
    monkeypatch.setattr("esper.tolaria.episode.Episode.train", None)  # none of it is repeated
    command(grow_command.main, "task=digits", "compare=false", *SHORT)
    assert (tmp_path / "ré sults/grown.pt2").exists()


def test_it_grows_a_language_model(command, tmp_path, corpus, capsys):
    text = "task=text", f"task.path={corpus}", "task.context=8"
    command(grow_command.main, *text, "compare=false", *SHORT)
    printed = capsys.readouterr().out
    assert "perplexity" in printed and "ungrown" not in printed
    tokenizer = Tokenizer.from_file(str(tmp_path / "ré sults/tokenizer.json"))
    tokens = torch.tensor([tokenizer.encode("The cat saw").ids])
    logits = torch.export.load(tmp_path / "ré sults/grown.pt2").module()(tokens)
    assert logits.shape == (*tokens.shape, tokenizer.get_vocab_size())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["task.host._target_=no.such.Net"], "Cannot import task.host._target_=no.such.Net"),
        ([OWN_HOST, "task.host.kwargs={depth: 2}"], "unexpected keyword argument 'depth'"),
        ([OWN_HOST, "task.host.kwargs.num_classes=2"], "has 2 outputs"),
        ([OWN_HOST, "task.host.kwargs.num_classes=12"], "12 outputs, for 10 classes"),
        ([OWN_HOST, "task.host.slots=[act]"], "The usable names are"),
        (["policy=clever"], "policy must be pretrained"),
        (["compare=yes"], "compare"),
        (["rounds=3"], "Unknown key"),
        (["plugins=absent.py"], "no such file"),
        (["schedule=no.such"], "Cannot use schedule=no.such"),
        (["epochs=2", "task.batches_per_step=3"], "Both epochs and"),
        (["resume=nowhere"], "its own settings, so leave out task"),
        (["device=tpu"], "no device"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(command, tmp_path, arguments, message):
    with pytest.raises(SystemExit, match=message):
        command(grow_command.main, "task=digits", *arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["policy=clever"], "policy must be"),
        (["device=tpu"], "no device"),
        (["blueprints.kwargs.absent.size=1"], "blueprints.kwargs"),
        (["task=tinystories", "task.host.heads=5"], "must divide"),
    ],
)
def test_settings_are_checked_before_any_data_is_read(command, monkeypatch, arguments, message):
    for loader in ("images.loading.data_folder", "text.loading.find_tinystories"):
        monkeypatch.setattr(f"esper.tasks.{loader}", lambda *_: pytest.fail("It read data."))
    with pytest.raises(SystemExit, match=message):
        command(grow_command.main, *arguments)


@pytest.mark.slow
@pytest.mark.parametrize("named", [OWN_HOST, "trust=a.B,tests.support.UsersNet"])
def test_a_saved_host_is_imported_only_when_it_is_named_again(command, tmp_path, named):
    command(train_command.main, *TINY_ARGUMENTS, OWN_HOST, "hydra.run.dir=run")
    for main, *arguments in (
        (train_command.main, "resume=run", "rounds=3"),
        (train_command.main, "config_json=run/config.json", "hydra.run.dir=copy"),
        (eval_command.main, "run=run", "episodes=2", "hardware.workers=1"),
    ):
        with pytest.raises(SystemExit, match=r"add trust=tests\.support\.UsersNet"):
            command(main, *arguments)
        command(main, *arguments, named)
    assert (tmp_path / "run/eval.json").exists() and (tmp_path / "copy/policy.pt").exists()


@pytest.mark.parametrize("start_small", [True, False])
def test_it_exports_only_the_awake_part_of_a_host_that_is_too_big(start_small, command, tmp_path):
    host = "task.host._target_=tests.subnetwork.models.resnet", "task.host.kwargs.channels=1"
    chosen = f"start_small={start_small}", "add_modules=false", "compare=false"
    command(grow_command.main, "task=digits", *host, *chosen, *SHORT)
    restored = esper.restore(tmp_path / "ré sults/grown.pt", resnet(1)).eval()
    exported = torch.export.load(tmp_path / "ré sults/grown.pt2").module()
    assert torch.allclose(exported(images := torch.rand(3, 1, 8, 8)), restored(images), atol=1e-4)
    assert (count_params(exported) < count_params(restored) / 2) == start_small

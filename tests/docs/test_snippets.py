"""Every block of Python in the docs runs, a page at a time and in its order."""

import re
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch import nn

import esper
from esper.config import TaskConfig
from esper.kasmina.model import count_params
from esper.tasks.registry import load_task
from tests.docs.test_links_and_commands import PAGES, ROOT, commands, tokens
from tests.support import digit_loaders, needs_data

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]
README = ROOT / "README.md"
STUDY = ROOT / "docs/tutorial-study.md"
APART = {README, STUDY, ROOT / "docs/extending.md"}  # the last, in tests/cli/test_plugins.py


def snippets(page):
    """Each with the heading that it stands under."""
    found, heading = tokens(page), ""
    for number, token in enumerate(found):
        if token.type == "heading_open":
            heading = found[number + 1].content
        elif token.type == "fence" and token.info in ("python", "py"):
            yield heading, token.content


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = (
            nn.Sequential(nn.Conv2d(inputs, 8, 1), nn.BatchNorm2d(8), nn.ReLU())
            for inputs in (1, 8, 8)
        )
        self.body, self.fc = nn.Sequential(*blocks), nn.Linear(8, 10)

    def forward(self, x):
        return self.fc(self.body(x).mean((2, 3)))


def usual_names():
    """What a fragment may take for granted."""
    train_loader, val_loader = digit_loaders(batch_size=50)
    libraries = {"esper": esper, "torch": torch, "nn": nn, "Net": Net}
    return libraries | {"model": Net(), "train_loader": train_loader, "val_loader": val_loader}


def lightnings_names():
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch, _index):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return {"module": Module(), "Trainer": partial(pl.Trainer, limit_train_batches=1, **quiet)}


def hugging_faces_names():
    import transformers as hf

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = hf.BertForSequenceClassification(
        hf.BertConfig(vocab_size=20, num_hidden_layers=2, **sizes)
    )
    rows = [{"input_ids": torch.randint(1, 20, (6,)), "labels": n % 2} for n in range(16)]
    args = hf.TrainingArguments("out", num_train_epochs=3, eval_strategy="epoch", report_to=[])
    classes = {
        name: getattr(hf, name) for name in ("Trainer", "AutoModelForSequenceClassification")
    }
    return classes | {"model": model, "args": args, "train": rows, "held_out": rows}


BY_HEADING = {"Lightning": lightnings_names, "Hugging Face": hugging_faces_names}


def run(page, names):
    for heading, code in snippets(page):
        names |= BY_HEADING.get(heading, dict)()
        exec(compile(code, f"{page.name}: {heading}", "exec"), names)
    return names


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _briefly(monkeypatch):
    grow, brief = esper.grow, {"episode_length": 6, "batches_per_step": 2}
    monkeypatch.setattr(esper, "grow", lambda *given, **options: grow(*given, **options | brief))


@pytest.mark.usefixtures("_briefly")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(snippets(page)) and page not in APART],
    ids=lambda page: page.name,
)
def test_a_pages_python_runs(page):
    names = run(page, {} if page.name.startswith("tutorial") else usual_names())
    if "controller" in names:  # a loop of one's own, which was then saved and loaded
        assert names["result"].model.grafts
        assert names["controller"].result().history == names["result"].history


@needs_data
def test_the_readmes_example_starts_as_it_says_and_ends_smaller(monkeypatch, capsys):
    def cifar(_root, download, transform):
        train = load_task(TaskConfig("cifar10")).train[:3000]
        return list(zip(map(transform, train.pixels.numpy()), train.labels.tolist(), strict=True))

    def form(line):
        """Without the figures, which a part of the data changes."""
        return re.sub(r"with .*:|[\d.]+", "", line).split()

    monkeypatch.setattr("torchvision.datasets.CIFAR10", cifar)
    names, said = run(README, {}), " ".join(capsys.readouterr().out.split())
    (quoted,) = re.findall(r"Starting with .*", README.read_text("utf-8"))
    assert form(re.search(r"Starting with .*? of this\.", said)[0]) == form(quoted)
    assert count_params(names["small"]) < count_params(names["result"].model) / 10
    assert names["result"].history[-1].val_quality > 25


def test_the_study_goes_from_its_plugin_to_its_verdicts(command, capsys):
    (_, plugin), (_, analysis) = snippets(STUDY)
    Path("timing.py").write_text(plugin, "utf-8")
    brief = {
        "envs=8": ["envs=1", "episode_length=7", "task.batches_per_step=1", "hardware.workers=1"],
        "episodes=10": ["episodes=2", "tuning_hosts=0", "hardware.workers=1"],
    }
    for program, *words in commands(STUDY):
        if program.startswith("esper-"):
            main = import_module(f"esper.cli.{program.removeprefix('esper-')}").main
            command(main, *(each for word in words for each in brief.get(word, [word])))
    exec(analysis, names := {})
    grown = names["decisions"].query("op == 'GERMINATE'")
    assert list(grown["step"]) == list(grown["policy.kwargs.step"]) == [0, 0, 0, 5, 5, 5]
    said = capsys.readouterr().out
    assert re.search(r"step=5 .*step=0 .*\[", said) and "learned − scratch" in said

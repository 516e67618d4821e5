"""Wrote `stored/`, with commit e220da5 first on the path: python -m tests.release.write_stored"""

import os
import shutil
from pathlib import Path

import torch
import yaml

import esper
from tests.release.models import GROWN

HERE = {"backend": "cpu", "workers": 1}


def config(**changes):
    values = esper.TrainingConfig.for_digits().to_dict()
    values |= {"n_episodes": 2, "n_envs": 2, "max_epochs": 6, "chunk_length": 6}
    values |= {"lstm_hidden_dim": 4, "hardware": HERE}
    return esper.TrainingConfig.from_dict(values | changes)


def write_runs():
    kinds = {
        "lstm": {},
        "search": {"policy": {"name": "search"}},
        "dual_ab": {"dual_ab": "gain-vs-loss"},
    }
    for name, changes in kinds.items():
        esper.train(config(**changes), run_dir=name, quiet=True)
    esper.evaluate("lstm", episodes=2, recipe="search/recipe.yaml", hardware=HERE, quiet=True)
    shutil.copy("lstm/policy.pt", "policy.pt")
    shutil.copy("search/recipe.yaml", "recipe.yaml")
    for pattern in (".lock", "events.out.*", "eval.png", "previous.pt", "best.pt"):
        for path in Path().rglob(pattern):
            path.unlink()


def write_grown(name, build, data):
    wide = "conv_light" if name == "cnn" else "mlp"
    seeds = [
        {"slot": "late", "blueprint": wide, "style": "GATED_GATE", "alpha_target": 0.7, "tempo": 3},
        {"slot": "mid", "blueprint": "attention", "style": "LINEAR_MULTIPLY", "tempo": 8},
        {"slot": "early", "blueprint": "norm", "tempo": 3},
    ]
    actions = [{"step": step, "op": "GERMINATE", **seed} for step, seed in enumerate(seeds)]
    recipe = Path("growing.yaml")
    recipe.write_text(yaml.safe_dump({"actions": actions}))
    torch.manual_seed(0)
    model, batches = build(), [data()]
    options = {"policy": recipe, "episode_length": 6, "batches_per_step": 4, "quiet": True}
    for times in ("once", "twice"):
        result = esper.grow(model, batches, batches, **options)
        model = result.model
        result.save(f"{name}-{times}.pt")
        torch.save(model(data()[0]).detach(), f"{name}-{times}-outputs.pt")
    recipe.unlink()


if __name__ == "__main__":
    folder = Path(__file__).with_name("stored")
    folder.mkdir()
    os.chdir(folder)
    write_runs()
    for name, (build, data) in GROWN.items():
        write_grown(name, build, data)

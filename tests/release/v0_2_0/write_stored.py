"""Wrote `stored/`, with commit d583fe6 first on the path.

Run it as `python -P -m tests.release.v0_2_0.write_stored`.
"""

import os
import shutil
import sys
from pathlib import Path

import torch
import yaml

import esper
from esper.cli import grow as grow_command
from esper.cli import train as train_command
from esper.runs.provenance import launched_by
from tests.release.models import images
from tests.release.v0_2_0.models import GROWN, POLICIES, STEPS_STORED, Loop, table_text

SMALL = (
    *("preset=digits", "rounds=2", "envs=2", "episode_length=6", "memory_size=4"),
    *("task.batches_per_step=4", "hardware=cpu", "hardware.workers=1"),
)
NO_RACE = "ppo.race_episodes=0"
RUNS = {
    "lstm": [NO_RACE],
    "slotwise": [NO_RACE, "policy=slotwise", "policy.warm_start=forks", "seed=1"],
    "search": ["policy=search"],
}
# Pictures, spare checkpoints, and files in which PyTorch or Hydra note where the code lay.
LEFT_OUT = (
    *(".lock", "events.out.*", "eval.png", "previous.pt", "best.pt"),
    *("*.pt2", "hydra.yaml", "multirun.yaml"),
)


def run(command, *arguments):
    sys.argv = ["esper", *arguments]
    command.main()


def stop_after_a_round(event):
    if isinstance(event, esper.RoundFinished):
        raise esper.StopRun("in the middle of the race")


def write_runs():
    for name, changes in RUNS.items():
        run(train_command, *SMALL, *changes, f"hydra.run.dir={name}")
    racing = esper.TrainingConfig.from_json_path("lstm/config.json")
    racing.rounds, racing.ppo.race_episodes = 4, 4
    with launched_by(["python", "race.py"]):  # or it would record where this Python lies
        esper.train(racing, run_dir="racing", callbacks=[stop_after_a_round])
    hardware = {"backend": "cpu", "workers": 1}
    esper.evaluate("lstm", episodes=2, recipe="search/recipe.yaml", hardware=hardware)
    sweep = "policy=heuristic", "rounds=1", "seed=1,2", "hydra.sweep.dir=sweep"
    run(train_command, "-m", *SMALL[:1], *SMALL[2:], *sweep, "hydra.sweep.subdir=${seed}")
    shutil.rmtree("sweep/2")  # as if the sweep had been stopped before that job


def write_grown(name, build, data):
    wide = "mlp" if name == "transformer" else "conv_light"
    seeds = [
        {"slot": "late", "blueprint": wide, "style": "GATED_GATE", "alpha_target": 0.7, "tempo": 3},
        {"slot": "mid", "blueprint": "attention", "style": "LINEAR_MULTIPLY", "tempo": 8},
        {"slot": "early", "blueprint": "norm", "tempo": 3},
    ]
    actions = [{"step": step, "op": "GERMINATE", **seed} for step, seed in enumerate(seeds)]
    recipe = Path(f"growing-{name}.yaml")
    recipe.write_text(yaml.safe_dump({"actions": actions}))
    torch.manual_seed(0)
    options = {"policy": recipe, "episode_length": 6, "batches_per_step": 4}
    result = esper.grow(build(), [data()], [data()], **options)
    result.save(f"{name}.pt")
    torch.save(result.model.state_dict(), f"{name}-state.pt")
    torch.save(result.model(data()[0]).detach(), f"{name}-outputs.pt")
    if recipe.name not in POLICIES.values():
        recipe.unlink()


def write_controller(name, policy):
    loop = Loop(policy).start().run(STEPS_STORED)
    parts = "model", "optimizer", "controller"
    saved = {part: getattr(loop, part).state_dict() for part in parts}
    result = loop.controller.result()
    saved["outputs"] = result.model(images()[0]).detach()
    saved["actions"] = [record.action for record in result.history]
    torch.save(saved, f"controller-{name}.pt")


def write_table():
    Path("table.csv").write_text(table_text())
    seed = {"step": 0, "op": "GERMINATE", "slot": "late", "blueprint": "norm", "tempo": 3}
    Path("growing-table.yaml").write_text(yaml.safe_dump({"actions": [seed]}))
    task = "task=table", "task.path=table.csv", "task.label=kind", "task.host.width=4"
    run(grow_command, *task, "policy=growing-table.yaml", "episode_length=6", "out=table")
    inputs = esper.table_inputs("table.csv", "table/inputs.json")
    outputs = torch.export.load("table/grown.pt2").module()(inputs).detach()
    torch.save({"inputs": inputs, "outputs": outputs}, "table-outputs.pt")
    Path("table.csv").unlink()
    growth = Path("table/growth.json")
    growth.write_text(growth.read_text().replace(f"{Path.cwd()}/", ""))


if __name__ == "__main__":
    folder = Path(__file__).with_name("stored")
    folder.mkdir()
    os.chdir(folder)
    write_runs()
    for name, (build, data) in GROWN.items():
        write_grown(name, build, data)
    for name, policy in POLICIES.items():
        write_controller(name, policy)
    write_table()
    for path in [path for pattern in LEFT_OUT for path in Path().rglob(pattern)]:
        path.unlink()

"""This check compares a run's estimated memory with its real peak, with the largest seeds grown.

python -m experiments.benchmarks.memory
"""

import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import psutil

import esper
from esper.config import overlay
from esper.tasks.registry import load_task
from esper.workers.memory import estimate, workload_of
from esper.workers.placement import place
from experiments.tables import print_table

SHORT = {
    "n_episodes": 1,
    "n_envs": 2,
    "max_epochs": 5,
    "budget": "batches",
    "task": {"batches_per_step": 1, "val_size": 32, "step_val_size": 32, "lr": 0.001},
    "hardware": {"backend": "cpu", "workers": 1},
}
# By name: a preset, the blueprint to grow in every slot, and changes.
CASES = {
    "wide CNN": ("cifar10", "conv_heavy", {"task": {"host": {"width": 192}, "batch_size": 4}}),
    "large batch": ("cifar10", "conv_heavy", {"task": {"host": {"width": 16}, "batch_size": 2048}}),
    "two workers": ("cifar10", "conv_heavy", {"hardware": {"workers": 2}}),
    "transformer": ("tinystories", "mlp", {"task": {"host": {"width": 512}, "batch_size": 4}}),
    "PPO": ("digits", None, {"lstm_hidden_dim": 1024, "ppo_updates_per_batch": 2}),
}


def held() -> int:
    """Return the bytes that this process and its workers hold. A shared page counts once."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def measure(name: str, folder: Path) -> tuple[float, float]:
    """Run one case, and return its estimated and its real peak memory, in bytes."""
    preset, blueprint, changes = CASES[name]
    values = overlay(
        overlay(getattr(esper.TrainingConfig, f"for_{preset}")().to_dict(), SHORT), changes
    )
    if blueprint:
        slots = enumerate(("early", "mid", "late"))
        actions = (
            f"{{step: {n}, op: GERMINATE, slot: {s}, blueprint: {blueprint}}}" for n, s in slots
        )
        (folder / "recipe.yaml").write_text(f"actions: [{', '.join(actions)}]")
        values["policy"] = {"name": "scripted", "recipe": folder / "recipe.yaml"}
    config = esper.TrainingConfig.from_dict(values | {"chunk_length": None})
    task, placement = load_task(config.task), place(config.hardware, config.envs)
    expected = sum(need.size for need in estimate(task, placement, workload_of(config)))
    samples, done = [held()], threading.Event()
    del task  # the run loads its own

    def watch() -> None:
        while not done.wait(0.05):
            samples.append(held())

    threading.Thread(target=watch, daemon=True).start()
    esper.train(config, run_dir=folder / "run", quiet=True)
    done.set()
    return expected, max(samples) - samples[0]


def main() -> None:
    """Measure the case that the command line names, or else print a table of them all."""
    if names := sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            print(*(f"{size / 1e9:.2f}" for size in measure(names[0], Path(folder))))
        return
    command = [sys.executable, "-m", "experiments.benchmarks.memory"]  # a fresh process for each
    rows = [[n, *subprocess.check_output([*command, n], text=True).split()] for n in CASES]
    print_table(["run", "estimate, GB", "peak, GB"], rows)


if __name__ == "__main__":
    main()

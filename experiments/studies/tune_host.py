"""This study scores learning rates and weight decays for a preset's ungrown host, on validation."""

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from esper.config import preset as preset_config
from esper.simic.scenario import scenario_on
from esper.tamiyo.baselines import NeverTamiyo
from esper.tasks.registry import load_task
from experiments.studies.trials import run_trials
from experiments.tables import print_table


def main(preset: str, rates: list[float], decays: list[float], hosts: int, out: Path) -> None:
    """Print the validation quality for each learning rate and weight decay."""
    config, path = preset_config(preset), out / preset / "host.json"
    task = load_task(config.task)

    def score(lr: float, weight_decay: float) -> str:
        config.task = replace(config.task, lr=lr, weight_decay=weight_decay)
        scenario = scenario_on(replace(task, config=config.task), config)
        name = f"batch_size={config.task.batch_size} lr={lr:g} weight_decay={weight_decay:g}"
        found = run_trials(path, scenario, {name: NeverTamiyo}, hosts)[name][:hosts]
        return f"{fmean(quality for quality, _ in found):.1f}"

    rows = [[f"{lr:g}", *(score(lr, decay) for decay in decays)] for lr in rates]
    print_table(["learning rate", *(f"weight decay {decay:g}" for decay in decays)], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("--rates", type=float, nargs="+", required=True)
    parser.add_argument("--decays", type=float, nargs="+", required=True)
    parser.add_argument("--hosts", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("outputs/studies"))
    main(**vars(parser.parse_args()))

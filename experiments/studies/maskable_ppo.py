"""This study checks Esper's PPO against sb3-contrib's MaskablePPO, with equal episodes.

For each random seed, both meet the same digits hosts in the same order, and get the same rewards.
Both are then scored on the same fresh hosts. A result that is already in the output folder is kept,
so `--out experiments/results` prints the table of the runs that the repository keeps.
"""

import argparse
import json
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch

import esper
from esper import TrainingConfig
from esper.config import EvalConfig
from esper.evaluation.baselines import fresh_hosts
from esper.evaluation.intervals import estimate, paired_difference
from esper.files import write_json
from esper.simic.scenario import load_scenario
from experiments.studies.playing import gains, play
from experiments.tables import print_table

SEEDS = [1, 2, 3]
ROUNDS, HOSTS = 20, 20


def train_espers(config: TrainingConfig, run_dir: Path):
    """Train with Esper's PPO, and return the policy and each round's gain."""
    run = esper.train(config, run_dir=run_dir, quiet=True)
    return run_dir, [record.gain for record in run.history]


def train_maskable(config: TrainingConfig, _: Path):
    """Train with MaskablePPO, and return the policy and each round's gain.

    It is set to update after each round. By default it would wait for more steps than the run has.
    """
    from sb3_contrib import MaskablePPO

    env, steps, episode_gains = esper.make_env(config), config.envs * config.episode_length, []

    def note_gain(names, _):
        episode_gains.extend(info["gain"] for info in names["infos"] if "gain" in info)
        return True

    def predict(observation, masks):
        return agent.predict(observation, action_masks=masks, deterministic=True)[0]

    options = {"n_steps": steps, "batch_size": steps // 2, "device": "cpu"}
    agent = MaskablePPO("MlpPolicy", env, seed=config.seed, **options)
    agent.learn(config.rounds * steps, note_gain)
    by_round = torch.tensor(episode_gains).view(config.rounds, config.envs).mean(1)
    return env.as_policy(predict), by_round.tolist()


LEARNERS = {"esper": train_espers, "maskable": train_maskable}


def run(config: TrainingConfig, folder: Path, seeds: list[int], count: int) -> None:
    """Train and score each learner with each random seed, skipping results that exist."""
    scenario, hosts, twins = load_scenario(config), fresh_hosts(count, EvalConfig.seed), None
    for name, train in LEARNERS.items():
        for seed in seeds:
            if (path := folder / f"{name}_seed={seed}.json").exists():
                continue
            with tempfile.TemporaryDirectory() as run_dir:
                policy, by_round = train(replace(config, seed=seed), Path(run_dir))
                traces = play(scenario, hosts, {name: scenario.policy(policy)})[name]
            twins = twins or play(scenario, hosts, {"never": scenario.policy("never")})["never"]
            grown = (" + ".join(f"{s.blueprint}@{s.slot}" for s in each.grown) for each in traces)
            scores = {"test_gains": gains(scenario, traces, twins), "training_gains": by_round}
            write_json(path, {**scores, "grown": Counter(grown)})


def print_comparison(folder: Path, seeds: list[int]) -> None:
    """Print the learners' gains. Each random seed's mean over the hosts is one sample."""
    rows, means = [], {}
    for name in LEARNERS:
        results = [json.loads((folder / f"{name}_seed={n}.json").read_text()) for n in seeds]
        means[name] = own = [fmean(result["test_gains"]) for result in results]
        early, late = (
            fmean(fmean(result["training_gains"][rounds]) for result in results)
            for rounds in (slice(5), slice(-5, None))
        )
        lead = "" if name == "esper" else paired_difference(means["esper"], own)
        rows.append([name, *(f"{each:+.2f}" for each in (early, late, *own)), estimate(own), lead])
    by_seed = (f"seed {seed}" for seed in seeds)
    print_table(["learner", "first 5 rounds", "last 5", *by_seed, "mean", "Esper's lead"], rows)


def main(seeds: list[int], out: Path) -> None:
    """Run the study on the digits, and print its table."""
    torch.set_num_threads(1)
    config = replace(TrainingConfig.for_digits(), rounds=ROUNDS)
    config.ppo.race_episodes = 0  # no warm start, so that both sides are PPO alone
    config.hardware.backend, config.hardware.workers = "cpu", 1
    (folder := out / "maskable_ppo").mkdir(parents=True, exist_ok=True)
    run(config, folder, seeds, HOSTS)
    print_comparison(folder, seeds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS, help="two or more")
    parser.add_argument("--out", type=Path, default=Path("outputs"))
    main(**vars(parser.parse_args()))

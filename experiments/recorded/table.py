"""Scores policies on the held-out hosts of the recorded runs, and checks that on real episodes.

Every policy is tuned or trained on the split `train` alone. A score is the mean validation gain
over the whole model, in points. Policies are kept in `--out`, so the command can be run in parts.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import torch
from scipy.stats import spearmanr

import esper
from esper.config import HeuristicConfig, PolicyConfig, preset
from esper.evaluation.intervals import estimate
from esper.evaluation.tuning import FixedPlan, best_settings
from esper.leyline.actions import WAKING, LifecycleOp, TamiyoDecision
from esper.leyline.reports import Rung
from esper.leyline.traces import EpisodeTrace, PairedEpisode
from esper.simic.scenario import Scenario, load_scenario
from esper.tamiyo.baselines import NeverTamiyo
from esper.tamiyo.features import SIZE_FEATURES, observe_offer
from esper.tamiyo.masks import limited_to
from esper.tamiyo.offers import offer_of
from esper.tamiyo.policy import PolicyFactory, TamiyoPolicy, starter_of
from esper.tasks.recorded.runs import RecordedHost, with_only
from esper.tolaria.groups import run_episodes
from esper.tolaria.replaying import first_node, play_recorded
from esper.tolaria.setup import EpisodeSpec
from experiments.recorded.hosts import drawn_host
from experiments.recorded.record import REPEATS, WAKING_STEPS, recording_code, rng_seeds_of
from experiments.studies.prove import train_or_resume
from experiments.tables import print_table

CONFIG = preset("recorded")
SEEDS = 1, 2, 3  # of each learner
REAL_HOSTS = 30
Hosts = Sequence[RecordedHost]


def gain(trace: EpisodeTrace, twin: EpisodeTrace) -> float:
    return PairedEpisode(trace, twin, 0, CONFIG.rent_weight).gain


def gains(policy: PolicyFactory, hosts: Hosts) -> list[float]:
    """Return a policy's gain on each host, as a mean over the repeats."""

    def once(number: int, repeat: int) -> float:
        own, twin = policy(number * REPEATS + repeat), NeverTamiyo()
        return gain(*(play_recorded(hosts[number], repeat, each) for each in (own, twin)))

    return [fmean(once(n, repeat) for repeat in range(REPEATS)) for n in range(len(hosts))]


def plan_gains(host: RecordedHost) -> np.ndarray:
    """Return the gain of every recorded plan, as (repeats, plans)."""
    return np.array([host.gains(repeat, CONFIG.rent_weight) for repeat in range(REPEATS)])


def best_recipe(hosts: Hosts) -> PolicyFactory:
    wakings = [(), *(((step, WAKING),) for step in WAKING_STEPS)]
    wakings.append(tuple((step, WAKING) for step in WAKING_STEPS))
    rungs = max(len(host.ladder) for host in hosts)
    plans = [FixedPlan(start, each) for start in range(rungs) for each in wakings]
    return max(plans, key=lambda plan: fmean(gains(plan.player, hosts))).player


def best_heuristic(scenario: Scenario, hosts: Hosts) -> PolicyFactory:
    def built(changes: dict) -> PolicyFactory:
        return scenario.policy(PolicyConfig("heuristic", heuristic=HeuristicConfig(**changes)))

    def judge(tried: Sequence[dict]) -> list[float]:
        return [fmean(gains(built(each), hosts)) for each in tried]

    return built(best_settings(judge, scenario.host.blueprints, CONFIG.episode_length, True))


def size_features(ladder: Sequence[Rung]) -> list[list[float]]:
    offers = (offer_of(ladder[: rung + 1]) for rung in range(len(ladder)))
    return [observe_offer(offer.signals, list(SIZE_FEATURES)) for offer in offers]


class FittedSize(NeverTamiyo):
    """Starts at the size from which a regression expects the most, and then waits."""

    def __init__(self, model, rng_seed: int = 0) -> None:
        self._model = model

    def starting_rung(self, ladder: Sequence[Rung]) -> int:
        return int(self._model.predict(size_features(list(ladder))).argmax())


def supervised_fit(hosts: Hosts) -> PolicyFactory:
    """Regress how far each fixed size falls short of its host's best, on the size's features."""
    from sklearn.ensemble import ExtraTreesRegressor

    rows, targets = [], []
    for host in (host for host in hosts if host.ladder):
        is_fixed = [not run.actions for run in host.repeats[0]]
        fixed = plan_gains(host).mean(0)[is_fixed]
        rows += size_features(host.ladder)
        targets += np.arcsinh(fixed - fixed.max()).tolist()
    model = ExtraTreesRegressor(200, min_samples_leaf=10, random_state=0).fit(rows, targets)
    return partial(FittedSize, model)


def espers_ppo(scenario: Scenario, folder: Path, seed: int) -> PolicyFactory:
    train_or_resume(replace(CONFIG, seed=seed), run_dir := folder / f"seed={seed}")
    return scenario.policy(run_dir)


def maskable_ppo(scenario: Scenario, folder: Path, seed: int) -> PolicyFactory:
    """Train sb3-contrib's MaskablePPO for as many episodes, with the best of three settings."""
    from sb3_contrib import MaskablePPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    env, path = esper.make_env(CONFIG), folder / f"maskable_seed={seed}.zip"
    if not path.exists():
        left = [CONFIG.rounds * CONFIG.envs]

        def has_episodes_left(names: dict, _: dict) -> bool:
            left[0] -= names["dones"].sum()
            return left[0] > 0

        scaled = VecNormalize(DummyVecEnv([lambda: env]), norm_obs=False, gamma=1.0)
        agent = MaskablePPO("MlpPolicy", scaled, seed=seed, gamma=1.0, n_steps=512, device="cpu")
        agent.learn(10**9, has_episodes_left).save(path)
    agent = MaskablePPO.load(path, device="cpu")

    def predict(observation, masks):
        return agent.predict(observation, action_masks=masks, deterministic=True)[0]

    return scenario.policy(env.as_policy(predict))


def contestants(scenario: Scenario, folder: Path) -> dict[str, list[PolicyFactory]]:
    """Return each row's policies. A learner has one for each random seed."""
    train = scenario.task.hosts("train")
    return {
        "random": [scenario.policy("random")],
        "the best fixed recipe": [best_recipe(train)],
        "the heuristic, as it ships": [scenario.policy("heuristic")],
        "the heuristic, tuned": [best_heuristic(scenario, train)],
        "a supervised fit": [supervised_fit(train)],
        "Esper's PPO": [espers_ppo(scenario, folder, seed) for seed in SEEDS],
        "sb3-contrib's MaskablePPO": [maskable_ppo(scenario, folder, seed) for seed in SEEDS],
    }


@dataclass
class AsRecorded:
    """Shows a policy a real episode, but offers it only the actions that were recorded."""

    policy: TamiyoPolicy
    host: RecordedHost
    start: int

    def __post_init__(self) -> None:
        self._node = first_node(self.host, 0, self.start)

    def starting_rung(self, _ladder: Sequence[Rung]) -> int:
        return self.start

    def decide(self, signals, reports, masks) -> TamiyoDecision:
        seeds = {(s, name) for s, own in self.host.reports.items() for name in own.candidates}
        shown = {slot: with_only(seeds, report) for slot, report in reports.items()}
        masks = replace(
            limited_to(masks, self._node.state.recorded), barred=self._node.masks.barred
        )
        action = self.policy.decide(signals, shown, masks).action
        if action.op is LifecycleOp.GERMINATE:  # with the recorded style and tempo
            action = next(
                each
                for each in self._node.state.recorded
                if (each.slot, each.blueprint) == (action.slot, action.blueprint)
            )
        self._node = self._node.after(action)
        return TamiyoDecision(action, "as recorded")


def real_gains(host: RecordedHost, policies: Sequence[PolicyFactory]) -> list[float]:
    """Train the host again with a new random seed, under each policy, and return their gains."""
    drawn, rng_seeds, by_start = drawn_host(host.name), rng_seeds_of(host.name, REPEATS), {}
    for number, factory in enumerate([NeverTamiyo, *policies]):
        policy = factory(rng_seeds.policy)
        start = starter(host.ladder) if host.ladder and (starter := starter_of(policy)) else 0
        own = AsRecorded(policy, host, start)
        by_start.setdefault(start, {})[number] = EpisodeSpec(rng_seeds, lambda _, own=own: own)
    traces = {}
    for start, specs in by_start.items():
        played = run_episodes(drawn.starting_at(start), list(specs.values()))
        traces.update(zip(specs, played, strict=True))
    return [gain(traces[number + 1], traces[0]) for number in range(len(policies))]


def main(out: Path, real: bool) -> None:
    torch.set_num_threads(1)
    out.mkdir(parents=True, exist_ok=True)
    scenario = load_scenario(CONFIG)
    hosts = scenario.task.hosts("test")
    if scenario.task.recording.code != recording_code():
        print("warning: the hosts' or the blueprints' code has changed since the recording.")
    players = contestants(scenario, out)
    scores = {name: np.array([gains(each, hosts) for each in own]) for name, own in players.items()}
    tables = list(map(plan_gains, hosts))
    best = np.array([table.max(1).mean() for table in tables])
    scores["the other repeat's best plan"] = np.array(
        [[fmean(t[r, t[1 - r].argmax()] for r in range(REPEATS)) for t in tables]]
    )
    scores["the optimum"] = best[None]
    checked = list(range(0, len(hosts), max(len(hosts) // REAL_HOSTS, 1)))[:REAL_HOSTS]
    rows = {
        name: [name, estimate(own.mean(0).tolist()), estimate((best - own.mean(0)).tolist())]
        for name, own in scores.items()
    }
    heading = [f"{len(hosts)} held-out hosts", "gain", "short of the optimum"]
    if real:
        every = [each for own in players.values() for each in own]
        found = np.array([real_gains(hosts[number], every) for number in checked]).mean(0).tolist()
        pairs = {
            name: (scores[name][:, checked].mean(), fmean(found.pop(0) for _ in own))
            for name, own in players.items()
        }
        for name, row in rows.items():
            row += [f"{each:+.2f}" for each in pairs[name]] if name in pairs else ["", ""]
        heading += [f"recorded, on {len(checked)}", "trained again"]
        print(f"Rank correlation: {spearmanr(*zip(*pairs.values(), strict=True)).statistic:.2f}")
    print_table(heading, list(rows.values()))
    for name, own in scores.items():
        if len(own) > 1:
            print(f"{name}, by seed:", *(f"{each:+.2f}" for each in own.mean(1)))
    noise = [stdev(np.diff(table, axis=0)[0].tolist()) / 2**0.5 for table in tables]
    print(f"A plan's score varies by {np.median(noise):.2f} between repeats, on the median host.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("outputs/recorded"))
    parser.add_argument("--real", action="store_true", help="also train 30 of the hosts again")
    main(**vars(parser.parse_args()))

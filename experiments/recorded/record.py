"""Records the runs of `task=recorded`: every plan on every host, with two random seeds.

Each host is kept in a file of its own, so the command can be stopped and run again.
"""

import argparse
import zlib
from itertools import combinations
from pathlib import Path

import torch
from joblib import Parallel, delayed, parallel_config

from esper.kasmina import subnetwork
from esper.leyline.actions import WAKING, FactoredAction
from esper.leyline.traces import EpisodeTrace
from esper.runs.provenance import commit
from esper.seeding import RngSeeds
from esper.simic.provenance import hosts_code
from esper.tamiyo.plans import quick_germination
from esper.tamiyo.policy import SHIPPED
from esper.tamiyo.policy_file import read_policy
from esper.tamiyo.recipes import SizedRecipe
from esper.tasks.recorded.runs import Recording, read_recording, recorded_host, write_recording
from esper.tasks.recorded.task import SHIPPED_RUNS
from esper.tolaria.groups import run_episodes
from esper.tolaria.setup import EpisodeSpec
from experiments.recorded import hosts
from experiments.recorded.hosts import FAMILIES, Host, drawn_host

REPEATS, SEEDS, SEED_STEP = 2, 3, 1
WAKING_STEPS = 2, 4
HOSTS = {"train": 40, "test": 20}  # of each family


def recording_code() -> str:
    """Return a fingerprint of the code that builds the hosts, their sizes and their seeds."""
    return hosts_code(hosts, subnetwork)


def rng_seeds_of(name: str, repeat: int) -> RngSeeds:
    number = zlib.crc32(name.encode())
    return RngSeeds(number, number).repeated(repeat)


def played(host: Host, repeat: int, recipes: list[SizedRecipe]) -> list[EpisodeTrace]:
    """Train the host under recipes that start at one size."""
    rng_seeds = rng_seeds_of(host.name, repeat)
    specs = [EpisodeSpec(rng_seeds, each.player(True), score_test=True) for each in recipes]
    return run_episodes(host.starting_at(recipes[0].start), specs)


@torch.no_grad()
def likeliest_seeds(twin: EpisodeTrace) -> list[FactoredAction]:
    """Return the seeds from which the shipped policy expects most, on the whole model."""
    policy, states = read_policy(SHIPPED["pretrained"]), twin.states[: SEED_STEP + 1]
    seen = torch.tensor([[policy.fit.observe(s.signals, s.reports) for s in states]])
    gains, space = policy.network(seen)[0].gains[0, -1], policy.fit.space(states[0].reports)
    expected = {
        quick_germination(slot, name): gains[row, column].item()
        for row, slot in enumerate(space.slots)
        for column, name in enumerate(space.blueprints)
        if name in states[0].reports[slot].candidates
    }
    return sorted(expected, key=expected.get, reverse=True)[:SEEDS]


def record(name: str, path: Path) -> None:
    """Play one host's whole tree with each random seed, and write it."""
    host = drawn_host(name)
    (twin,) = played(host, 0, [SizedRecipe({})])
    seeds = [SizedRecipe({SEED_STEP: seed}) for seed in likeliest_seeds(twin)]
    by_start = [[SizedRecipe({}), *seeds]]
    for start in range(1, len(host.setup.rungs)):
        counts = range(min(start, len(WAKING_STEPS)) + 1)
        steps = (each for count in counts for each in combinations(WAKING_STEPS, count))
        by_start.append([SizedRecipe(dict.fromkeys(each, WAKING), start) for each in steps])
    repeats = [
        [trace for recipes in by_start for trace in played(host, repeat, recipes)]
        for repeat in range(REPEATS)
    ]
    own = recorded_host(name, host.split, host.about, repeats)
    write_recording(Recording(commit(), recording_code(), [own]), path)


def main(kept: Path, out: Path, jobs: int) -> None:
    torch.set_num_threads(1)
    kept.mkdir(parents=True, exist_ok=True)
    counts = {family: HOSTS[split] for family, (_, split, _) in FAMILIES.items()}
    names = [f"{f}/{n}" for f, count in counts.items() for n in range(count)]
    names.sort(key=lambda name: int(name.split("/")[1]) / counts[name.split("/")[0]])
    paths = {name: kept / f"{name.replace('/', '_')}.json.xz" for name in names}
    code = recording_code()
    is_kept = {n: path.exists() and read_recording(path).code == code for n, path in paths.items()}
    with parallel_config("loky", inner_max_num_threads=1):
        Parallel(jobs, verbose=5)(delayed(record)(n, paths[n]) for n in names if not is_kept[n])
    parts = [read_recording(path) for path in paths.values()]
    write_recording(Recording(parts[0].commit, code, [each.hosts[0] for each in parts]), out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kept", type=Path, default=Path("outputs/recorded/hosts"))
    parser.add_argument("--out", type=Path, default=SHIPPED_RUNS)
    parser.add_argument("--jobs", type=int, default=-1)
    main(**vars(parser.parse_args()))

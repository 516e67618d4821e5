"""Trains and scores a model of either the small zoo or the standard models, in the same way."""

from collections.abc import Mapping
from functools import cache

from esper.kasmina.analysis.sites import find_sites
from esper.leyline.slots import Sites
from esper.tamiyo.resolver import PolicyChoice
from experiments.standard import entries as standard
from experiments.standard import runs
from experiments.zoo import entries as small
from experiments.zoo import growing
from experiments.zoo.data import load
from experiments.zoo.shuffling import Observations, Watched

DEFAULT = "pretrained"
Entry = small.Entry | standard.Entry
Zoos = Mapping[str, Mapping[str, Entry]]
CHOOSING = {"small": small.CHOOSING, "standard": standard.CHOOSING}
SCORED = {"small": small.ZOO, "standard": standard.STANDARD}


@cache
def sites_of(entry: Entry) -> Sites:
    if isinstance(entry, small.Entry):
        return growing.sites_of(entry)
    return find_sites(runs.built(entry, 0), load(entry.data).train.inputs[:4])


def topology_of(entry: Entry) -> str:
    return next(iter(sites_of(entry).values())).topology


def accuracy(entry: Entry, policy: PolicyChoice, rng_seed: int, split: str) -> float:
    if isinstance(entry, standard.Entry):
        return runs.grown(entry, rng_seed, policy=policy)[split]
    model = growing.trained(entry, policy, rng_seed).model
    return growing.accuracy(model, getattr(load(entry.data), split))


def watched_run(zoo: str, name: str, rng_seed: int, _version: str) -> tuple[float, Observations]:
    """Grow a model by the default policy, and return its test score and what the policy saw."""
    policy = Watched(DEFAULT, sites_of(entry := SCORED[zoo][name]))
    return accuracy(entry, policy, rng_seed, "test"), policy.observations


def donor_of(name: str, entries: Mapping[str, Entry]) -> str:
    """Return the next model of the same topology or, if there is no other, of any."""
    alike = [each for each in entries if topology_of(entries[each]) == topology_of(entries[name])]
    names = alike if len(alike) > 1 else list(entries)
    return names[(names.index(name) + 1) % len(names)]

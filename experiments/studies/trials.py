"""This module keeps a study's validation scores in a file, so that it can stop and run again."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path

from esper.leyline.reports import rent
from esper.seeding import RngSeeds
from esper.simic.provenance import scenarios_code
from esper.simic.scenario import Scenario
from esper.tamiyo.baselines import NeverTamiyo
from esper.tamiyo.policy import PolicyFactory
from esper.tolaria.setup import EpisodeSpec
from experiments.kept import Store
from experiments.studies.playing import pool_for

Scores = dict[str, list[list[float]]]  # by candidate and host, the quality and the parameters


def run_trials(
    path: Path, scenario: Scenario, policies: Mapping[str, PolicyFactory], hosts: int
) -> Scores:
    """Play the trials that the file lacks, and return all the scores in it."""
    store, code = Store(path), scenarios_code(scenario)
    store.check(policies, code)
    scores = deepcopy(store.results)
    missing = [[n for n in policies if len(scores.get(n, [])) <= host] for host in range(hosts)]
    if not any(missing):
        return scores
    with pool_for(scenario, hosts) as pool:
        jobs = {
            host: pool.submit(
                [EpisodeSpec(RngSeeds(host, host), policies[name]) for name in names],
                pool.placement.device_of(host),
            )
            for host, names in enumerate(missing)
            if names
        }
        for host, job in jobs.items():
            for name, trace in zip(missing[host], job(), strict=True):
                scores.setdefault(name, []).append([trace.validation.quality, trace.params])
            store.put(scores, code)
    return scores


def trial_gains(
    path: Path, scenario: Scenario, policies: Mapping[str, PolicyFactory], hosts: int
) -> dict[str, list[float]]:
    """Return each policy's gains over the ungrown twin, less the parameter penalty."""
    scores = run_trials(path, scenario, {"never": NeverTamiyo, **policies}, hosts)
    weight, twins = scenario.config.rent_weight, scores["never"][:hosts]
    return {
        name: [
            quality - twins_quality - rent(params, twins_params, weight)
            for (quality, params), (twins_quality, twins_params) in zip(
                scores[name], twins, strict=False
            )
        ]
        for name in policies
    }

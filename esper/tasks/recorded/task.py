"""This module defines `task=recorded`, whose episodes are looked up and not trained."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import takewhile
from pathlib import Path

import torch

from esper.config import TaskConfig, TrainingConfig
from esper.errors import ConfigError
from esper.kasmina.seeds.registry import blueprints_of
from esper.leyline.measures import Measure
from esper.seeding import RngSeeds
from esper.tasks.assorted.models import Perceptron
from esper.tasks.custom import Pairs, TensorTask
from esper.tasks.objective import Objective
from esper.tasks.recorded.runs import RecordedHost, Recording, read_recording

SHIPPED_RUNS = Path(__file__).with_name("runs.json.xz")
TOPOLOGIES = "cnn", "mlp", "transformer"
# The runs were recorded with these settings, so no other value could have an effect.
AS_RECORDED = {
    "start_small": True,
    "budget": "compute",
    "budget_range": None,
    "slots": ["early", "mid", "late"],
    "max_seeds": None,
    "advance": "auto",
    "gates": "permissive",
    "unseen_rate": None,
    "offered_blueprints": None,
}


@dataclass(frozen=True, kw_only=True)
class RecordedTask(TensorTask):
    """This task draws its hosts from recorded runs. Its own model only lends its slots' names."""

    path: Path

    @cached_property
    def recording(self) -> Recording:
        """These are the recorded hosts, and the code that ran them."""
        return _read(self.path, self.path.stat().st_mtime_ns)

    @property
    def topologies(self) -> tuple[str, ...]:
        """Return the model families, such as `cnn`, that the recorded hosts may have."""
        return TOPOLOGIES

    def hosts(self, split: str) -> list[RecordedHost]:
        """Return the hosts of the split `train` or `test`."""
        if not (hosts := [host for host in self.recording.hosts if host.split == split]):
            raise ConfigError(f"{self.path} has no host in the split {split!r}; use train or test.")
        return hosts

    def draw(self, rng_seeds: RngSeeds, split: str) -> tuple[RecordedHost, int]:
        """Return a group's host, and which of that host's repeats it plays."""
        hosts = self.hosts(split)
        host = hosts[rng_seeds.variant % len(hosts)]
        is_repeat = rng_seeds.drawn_as is not None  # which must not have the first one's luck
        return host, (rng_seeds.budget + is_repeat) % len(host.stored_repeats)

    def each_host_once(self, endless: Iterable[RngSeeds], split: str, count: int) -> list[RngSeeds]:
        """Return the first `count` of some random seeds that each draw another host."""
        if count > (most := len(self.hosts(split))):
            raise ConfigError(f"The split {split} has {most} recorded hosts. Give episodes={most}.")
        by_host: dict[str, RngSeeds] = {}
        for rng_seeds in takewhile(lambda _: len(by_host) < count, endless):
            by_host.setdefault(self.draw(rng_seeds, split)[0].name, rng_seeds)
        return list(by_host.values())

    def check_settings(self, config: TrainingConfig) -> None:
        """Raise `ConfigError` for a setting that differs from what the runs were recorded with."""
        length = self.recording.hosts[0].metrics.episode_length
        for key, value in {**AS_RECORDED, "episode_length": length}.items():
            if getattr(config, key) != value:
                raise ConfigError(f"These runs were recorded with {key}={value}. Set it so.")
        if config.task != TaskConfig("recorded", config.task.data_dir, config.task.path):
            raise ConfigError("task=recorded takes no setting but task.path.")


@cache
def _read(path: Path, _changed: int) -> Recording:
    """Read a recording, in which each slot bars every blueprint that was not recorded there."""
    recording, names = read_recording(path), blueprints_of(TOPOLOGIES)
    for host in recording.hosts:
        for slot, report in host.reports.items():
            barred = tuple(name for name in names if name not in report.candidates)
            host.reports[slot] = replace(report, barred=barred)
    return recording


def recorded(config: TaskConfig) -> RecordedTask:
    """Load the recorded runs that come with Esper, or those in the file `task.path`."""
    path = Path(config.path or SHIPPED_RUNS)
    if not path.is_file():
        raise ConfigError(f"There is no file {path}. task=recorded needs a file of recorded runs.")
    recording = _read(path, path.stat().st_mtime_ns)
    # The file's hash stands in for the data, so that a run's fingerprint tells recordings apart.
    digest = torch.tensor(list(hashlib.sha256(path.read_bytes()).digest()))
    data = Pairs(digest.float().view(-1, 1), digest % 2)
    return RecordedTask(
        config=config,
        objective=Objective(Measure.ACCURACY),
        summary=f"Recorded runs of {len(recording.hosts):,} hosts, by code {recording.code}",
        train=data,
        validation=data,
        test=data,
        new_host=partial(Perceptron((4, 4, 4), False, False, 0).build, (1,), 2),
        path=path,
    )

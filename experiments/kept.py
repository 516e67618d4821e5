"""This module caches expensive results in a file, so that a study can be stopped and resumed."""

import inspect
import json
import sys
import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from joblib import Parallel, delayed

from esper.errors import note_once
from esper.files import check_format, write_json
from esper.runs.folder import POLICY_FILE
from esper.runs.provenance import about_other_code
from esper.seeding import single_thread
from esper.simic.provenance import hosts_code
from esper.tamiyo.policy import SHIPPED

KEPT_FORMAT = 2  # 1 is the bare mapping of results, and does not name their code


class Store:
    """Holds a file's results by key, each with a fingerprint of the code that made it."""

    def __init__(self, path: Path) -> None:
        stored = json.loads(path.read_text()) if path.exists() else {}
        if "format" not in stored:
            stored = {"format": 1, "results": stored, "code": {}}
        check_format(stored["format"], KEPT_FORMAT, path)
        self.path, self.results, self._code = path, stored["results"], stored["code"]

    def check(self, keys: Iterable[str], code: str) -> None:
        """Warn if other or unknown code made any of the results that are about to be reused."""
        made_by = (self._code.get(key) for key in keys if key in self.results)
        if caveat := about_other_code(f"results in {self.path}", made_by, code):
            note_once(f"warning: {caveat}")

    def put(self, results: Mapping[str, Any], code: str) -> None:
        """Write results into the file. One that extends an earlier result keeps that one's code."""
        self._code |= {key: code for key in results if key not in self.results}
        self.results |= results
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_json(self.path, {"format": KEPT_FORMAT, "results": self.results, "code": self._code})


def read_kept(path: Path) -> dict[str, Any]:
    """Return the results that a file holds, or none if it does not exist."""
    return Store(path).results


def kept(path: Path, jobs: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
    """Return each job's result by its key, running only the jobs that the file lacks.

    They run on as many cores as `joblib.parallel_config` gives. It warns of results that were kept
    before a change to the blueprints, the hosts, or the package that defines the jobs.
    """
    store, code = Store(path), _code_of(frozenset(map(_package_of, jobs.values())))
    store.check(jobs, code)
    missing = [key for key in jobs if key not in store.results]
    ending = Parallel(return_as="generator")(delayed(_run)(jobs[key]) for key in missing)
    for key, result in zip(missing, ending, strict=True):
        store.put({key: result}, code)
    return {key: store.results[key] for key in jobs}


def version_of(policy: str) -> str:
    """Return a cache key that changes with a policy's file, so that a retrained one is rescored."""
    path = SHIPPED.get(policy, Path(policy))
    path = path / POLICY_FILE if path.is_dir() else path
    return f"policy {zlib.crc32(path.read_bytes()):x}" if path.is_file() else policy


def _package_of(job: Callable[[], Any]) -> str:
    """Return the name of the package that defines a job, even one run by `python -m`, or ""."""
    function = job.func if isinstance(job, partial) else job
    return getattr(inspect.getmodule(function), "__package__", None) or ""


@cache
def _code_of(packages: frozenset[str]) -> str:
    return hosts_code(*(sys.modules[name] for name in sorted(packages) if name in sys.modules))


def _run(job: Callable[[], Any]) -> Any:
    with single_thread():
        return job()

"""This module caches expensive results in a file, so that a study can be stopped and resumed."""

import json
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from joblib import Parallel, delayed

from esper.files import write_json
from esper.runs.folder import POLICY_FILE
from esper.seeding import single_thread
from esper.tamiyo.policy import SHIPPED


def read_kept(path: Path) -> dict[str, Any]:
    """Return the results that a file holds, or none if it does not exist."""
    return json.loads(path.read_text()) if path.exists() else {}


def kept(path: Path, jobs: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
    """Return each job's result by its key, running only the jobs that the file lacks.

    They run on as many cores as `joblib.parallel_config` gives. The keys do not depend on the
    code, so delete the file if that changes.
    """
    results = read_kept(path)
    missing = [key for key in jobs if key not in results]
    path.parent.mkdir(parents=True, exist_ok=True)
    ending = Parallel(return_as="generator")(delayed(_run)(jobs[key]) for key in missing)
    for key, result in zip(missing, ending, strict=True):
        results[key] = result
        write_json(path, results)
    return {key: results[key] for key in jobs}


def version_of(policy: str) -> str:
    """Return a cache key that changes with a policy's file, so that a retrained one is rescored."""
    path = SHIPPED.get(policy, Path(policy))
    path = path / POLICY_FILE if path.is_dir() else path
    return f"policy {zlib.crc32(path.read_bytes()):x}" if path.is_file() else policy


def _run(job: Callable[[], Any]) -> Any:
    with single_thread():
        return job()

"""Results that are dear, kept in a file so that a study can be stopped and run again."""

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
    return json.loads(path.read_text()) if path.exists() else {}


def kept(path: Path, jobs: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
    """Each job's result, by its key. No key covers the code: if that changes, delete the file.

    Those that the file lacks run on as many cores as `joblib.parallel_config` gives.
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
    """A policy that is trained again under the same path is scored again."""
    path = SHIPPED.get(policy, Path(policy))
    path = path / POLICY_FILE if path.is_dir() else path
    return f"policy {zlib.crc32(path.read_bytes()):x}" if path.is_file() else policy


def _run(job: Callable[[], Any]) -> Any:
    with single_thread():
        return job()

"""Saves and reads a run's evaluations: the latest in `eval.json`, and earlier ones beside it."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from esper.errors import ConfigError, note_once
from esper.files import check_format, write_atomically, write_json

EVAL_FILE = "eval.json"
EARLIER_FOLDER = "earlier_evals"
# Format 2 has no `oracle`, `tuning_hosts` or starting sizes. Format 1 also has no `ran_on`,
# `rounds`, `budget`, curves, `plain`, `heavy` or `replay`.
EVAL_FORMAT = 3
# The keys that say how an evaluation was run. The other keys hold its results.
_SETTINGS = (
    *("episodes", "seed", "mode", "budget", "task", "heuristic", "recipe"),
    *("ran_on", "rounds", "tuning_hosts"),
)

Evaluation = dict[str, Any]


def save_evaluation(run_dir: Path, evaluation: Evaluation, picture: bytes) -> None:
    """Write `eval.json` and its plot, archiving any earlier evaluation that had other settings."""
    path, folder = run_dir / EVAL_FILE, run_dir / EARLIER_FOLDER
    if path.is_file() and (kept := _name_of(path)) != _name(evaluation):
        folder.mkdir(exist_ok=True)
        for each in filter(Path.is_file, (path, path.with_suffix(".png"))):
            write_atomically(folder / f"{kept}{each.suffix}", each.read_bytes())
    write_json(path, evaluation)
    write_atomically(path.with_suffix(".png"), picture)


def read_evaluations(run_dir: Path) -> list[Evaluation]:
    """Return a run's evaluations, the latest last. Skip an unreadable one, with a warning."""
    found = []
    for path in [*sorted((run_dir / EARLIER_FOLDER).glob("eval-*.json")), run_dir / EVAL_FILE]:
        try:
            evaluation = json.loads(path.read_bytes())
            check_format(evaluation["format"], EVAL_FORMAT, path)
            float(evaluation["policies"]["learned"]["gain"])
            factor_in(evaluation, "learned")
            found.append(evaluation)
        except FileNotFoundError:
            pass
        except ConfigError as error:
            note_once(f"warning: {error}")
        except (OSError, ValueError, KeyError, TypeError, ZeroDivisionError):
            note_once(f"warning: left out {path}, as damaged.")
    return found


def factor_in(evaluation: Evaluation, policy: str) -> float:
    """Return a policy's training FLOPs as a multiple of those of the never-growing baseline."""
    policies = evaluation["policies"]
    return float(policies[policy]["train_flops"] / policies["never"]["train_flops"])


def _name(evaluation: Mapping[str, Any]) -> str:
    settings = json.dumps([evaluation.get(key) for key in _SETTINGS], sort_keys=True)
    return f"eval-{hashlib.sha256(settings.encode()).hexdigest()[:10]}"


def _name_of(path: Path) -> str:
    with suppress(ValueError, AttributeError):
        return _name(json.loads(path.read_bytes()))
    return "damaged"

"""Going on with a run: because the command says so, or because Slurm has requeued its job."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import esper
from esper.cli.structured import compose, layered_values, typed_values
from esper.config import KEY_OF_FIELD, TrainingConfig, flattened, read_config_json, with_field_names
from esper.errors import ConfigError
from esper.files import full_path, write_atomically
from esper.run_folder import holds_run, read_result

SLURM_FILE = ".slurm_job"


def resume_from_command(overrides: Sequence[str]) -> None:
    if flags := [each for each in overrides if each.startswith(("-", "hydra"))]:
        raise ConfigError(f"resume goes on in the run's own folder, and takes no {flags[0]}.")
    composed = compose("config", overrides)
    typed = typed_values(composed, overrides)
    run_dir = full_path(typed.pop("resume"))
    rounds, hardware = typed.pop("rounds", None), typed.pop("hardware", None)
    # A preset, an experiment or a JSON file speaks for every key.
    whole = any(each.startswith(("preset=", "experiment=", "config_json=")) for each in overrides)
    asked = layered_values(composed, overrides) if whole else with_field_names(typed)
    if composed["config_json"]:
        from_json = read_config_json(composed["config_json"])
        rounds = asked["n_episodes"] if "n_episodes" in from_json else rounds
        hardware = asked["hardware"] if "hardware" in from_json else hardware
    saved = flattened(read_result(run_dir)[0].to_dict())
    for name, value in flattened(asked).items():
        if value != saved.get(name) and not name.startswith(("n_episodes", "hardware.")):
            raise ConfigError(
                f"{KEY_OF_FIELD.get(name, name)}={value} conflicts with {saved.get(name)} in "
                f"{run_dir}. A resume may change only rounds and hardware."
            )
    target = composed["task"]["host"]["_target_"]
    esper.resume(run_dir, rounds=rounds, hardware=hardware, host_target=target)


def note_slurm_job(run_dir: Path) -> None:
    if (job := os.environ.get("SLURM_JOB_ID")) and not holds_run(run_dir):
        write_atomically(run_dir / SLURM_FILE, job.encode())


def run_before_requeue(run_dir: Path, config: TrainingConfig) -> Path | None:
    """The folder in which this Slurm job began this run, if the job has been restarted."""
    if os.environ.get("SLURM_RESTART_COUNT", "0") == "0":
        return None
    # The default folder has the time in its name, so the first try's is another beside it.
    notes = [*run_dir.parent.glob(f"*/{SLURM_FILE}"), *Path("outputs").glob(f"*/*/{SLURM_FILE}")]
    for note in sorted(notes, key=lambda note: note.parent != run_dir):
        same_job = note.read_text() == os.environ.get("SLURM_JOB_ID") and holds_run(note.parent)
        if same_job and _sans_hardware(read_result(note.parent)[0]) == _sans_hardware(config):
            return note.parent
    return None


def _sans_hardware(config: TrainingConfig) -> dict[str, Any]:
    return config.to_dict() | {"hardware": None}

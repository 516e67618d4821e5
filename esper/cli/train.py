"""The `esper-train` command."""

import sys
from contextlib import suppress
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

import esper
from esper.cli.arguments import TRAIN, prepare, unswept_keys
from esper.cli.faults import short_errors, stopping_on_sigterm
from esper.cli.help import train_help
from esper.cli.plugins import load_plugins, split_off
from esper.cli.resuming import SLURM_FILE, note_slurm_job, resume_from_command, run_before_requeue
from esper.cli.structured import layered_values, plain, register
from esper.cli.sweeps import leave_with_sweep, naming_failed_jobs, workers_for_a_job
from esper.config import TrainingConfig
from esper.presets import CONF_DIR
from esper.run_folder import check_host_is_named, holds_run, record_failure


def job(plugins: str | None, composed: DictConfig) -> float:
    """One run. Its validation gain is what a sweeper optimises."""
    runtime = HydraConfig.get()
    run_dir = Path(runtime.runtime.output_dir)
    leave_with_sweep(runtime.launcher)
    try:
        load_plugins(plugins)  # again, since a launcher's process is a new one
        config = TrainingConfig.from_dict(layered_values(plain(composed), runtime.overrides.task))
        target = composed.task.host._target_  # the command's, and not that of config_json
        check_host_is_named(config, target, "TrainingConfig.from_json_path")
        if not config.hardware.workers and not config.hardware.devices:
            config.hardware.workers = workers_for_a_job(runtime.launcher, config.hardware.backend)
        with stopping_on_sigterm():
            if earlier := run_before_requeue(run_dir, config):
                return esper.resume(
                    earlier, hardware=vars(config.hardware), host_target=target
                ).gain
            note_slurm_job(run_dir)
            return esper.train(config, run_dir=run_dir).gain
    except Exception as error:
        if runtime.mode is RunMode.MULTIRUN and not holds_run(run_dir):
            record_failure(run_dir, error)
        raise
    finally:
        if not holds_run(run_dir):  # Hydra made the folder, for a run that was then refused
            with suppress(OSError):
                (run_dir / SLURM_FILE).unlink(missing_ok=True)
                run_dir.rmdir()


def main() -> None:
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(train_help(), end="")
        return
    with short_errors(), stopping_on_sigterm():
        register()
        plugins, arguments = split_off("plugins", sys.argv[1:])
        arguments = prepare(arguments, TRAIN)
        load_plugins(plugins)
        if any(argument.lstrip("+").startswith("resume=") for argument in arguments):
            resume_from_command(arguments)
            return
        naming = (
            f"hydra.job.config.override_dirname.exclude_keys=[{','.join(unswept_keys(arguments))}]"
        )
        sys.argv[1:] = [naming, *arguments]
        with naming_failed_jobs():
            hydra.main(str(CONF_DIR), "config", version_base="1.3")(
                lambda config: job(plugins, config)
            )()


if __name__ == "__main__":
    main()

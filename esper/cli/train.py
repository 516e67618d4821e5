"""The `esper-train` command."""

import sys
from contextlib import suppress
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

import esper
from esper.cli.arguments import TRAIN, prepare
from esper.cli.faults import short_errors
from esper.cli.help import train_help
from esper.cli.structured import register, to_training_config
from esper.presets import CONF_DIR


def job(composed: DictConfig) -> float:
    """One run. Its validation gain is what a sweeper optimises."""
    hydra_config = HydraConfig.get()
    run_dir = Path(hydra_config.runtime.output_dir)
    try:
        config = to_training_config(composed, hydra_config.overrides.task)
        return esper.train(config, run_dir=run_dir).gain
    finally:
        with suppress(OSError):
            run_dir.rmdir()  # Hydra made it; a run that was refused leaves it empty


def main() -> None:
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(train_help(), end="")
        return
    with short_errors():
        sys.argv[1:] = prepare(sys.argv[1:], TRAIN)
        register()
        hydra.main(str(CONF_DIR), "config", version_base="1.3")(job)()


if __name__ == "__main__":
    main()

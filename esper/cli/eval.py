"""The `esper-eval` command."""

import sys
from typing import Any

import hydra
from omegaconf import OmegaConf

import esper
from esper.cli.arguments import EVAL, prepare
from esper.cli.faults import short_errors
from esper.cli.help import eval_help
from esper.cli.structured import register, typed_values
from esper.errors import ConfigError
from esper.presets import CONF_DIR


def main() -> None:
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(eval_help(), end="")
        return
    with short_errors():
        overrides = prepare(sys.argv[1:], EVAL)
        register()
        with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
            composed: Any = OmegaConf.to_container(hydra.compose("eval", overrides), resolve=True)
        typed = typed_values(composed, overrides)
        if not typed.get("run"):
            raise ConfigError("Name the run to evaluate: esper-eval run=DIR.")
        esper.evaluate(**typed)


if __name__ == "__main__":
    main()

"""The `esper-eval` command."""

import sys

import esper
from esper.cli.arguments import EVAL, prepare
from esper.cli.faults import short_errors
from esper.cli.help import eval_help
from esper.cli.plugins import load_plugins, split_off
from esper.cli.structured import compose, register, typed_values
from esper.errors import ConfigError


def main() -> None:
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(eval_help(), end="")
        return
    with short_errors():
        plugins, arguments = split_off("plugins", sys.argv[1:])
        overrides = prepare(arguments, EVAL)
        register()
        load_plugins(plugins)
        typed = typed_values(compose("eval", overrides), overrides)
        if not typed.get("run"):
            raise ConfigError("Name the run to evaluate: esper-eval run=DIR.")
        esper.evaluate(**typed)


if __name__ == "__main__":
    main()

"""The `esper-grow` command."""

import sys

from esper.cli.arguments import GROW, prepare
from esper.cli.faults import short_errors
from esper.cli.help import grow_help
from esper.cli.plugins import load_plugins, split_off
from esper.cli.structured import compose, register
from esper.config import GrowConfig


def main() -> None:
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(grow_help(), end="")
        return
    with short_errors():
        plugins, arguments = split_off("plugins", sys.argv[1:])
        policy, arguments = split_off("policy", arguments)  # Hydra would take it for a group
        overrides = prepare(arguments, GROW)
        register()
        load_plugins(plugins)
        values = compose("grow", overrides)
        config = GrowConfig.build(values if policy is None else values | {"policy": policy})

        from esper.api.growing import grow_on_task  # loads torch

        grow_on_task(config)


if __name__ == "__main__":
    main()

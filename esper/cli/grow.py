"""The `esper-grow` command."""

import sys

from esper.cli.arguments import GROW, prepare, split_off
from esper.cli.faults import short_errors
from esper.cli.flags import request_for
from esper.cli.help import grow_help
from esper.cli.plugins import load_plugins
from esper.cli.trust import split_off_trust
from esper.config import GrowConfig
from esper.config.composer import plain
from esper.terminal import Screen


def main() -> None:
    if {"-h", "--help"} & set(sys.argv[1:]):
        Screen().write(grow_help())
        return
    with short_errors():
        plugins, arguments = split_off("plugins", sys.argv[1:])
        policy, arguments = split_off("policy", arguments)  # Hydra would take it for a group
        trust, arguments = split_off_trust(arguments, GROW)
        request = request_for("grow", *prepare(arguments, GROW))
        load_plugins(plugins)
        values = plain(request.compose()) | {"trust": trust}
        config = GrowConfig.build(values if policy is None else values | {"policy": policy})

        from esper.api.growing_on_task import grow_on_task  # loads torch

        grow_on_task(config)


if __name__ == "__main__":
    main()

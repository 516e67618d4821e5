"""The `esper-grow` command trains one model while a trained policy adds modules to it."""

import sys

from esper.cli.arguments import GROW, prepare, split_off, split_off_trust
from esper.cli.config_files import request_for
from esper.cli.errors import short_errors
from esper.cli.help import grow_help
from esper.cli.settings import load_plugins
from esper.config import GrowConfig
from esper.config.presets import plain
from esper.errors import ConfigError
from esper.files import full_path

CODE_KEYS = "task.host._target_", "schedule"  # repeating one on a resume trusts it


def main() -> None:
    """Run `esper-grow` with the arguments in `sys.argv`."""
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(grow_help(), end="")
        return
    with short_errors():
        plugins, arguments = split_off("plugins", sys.argv[1:])
        policy, arguments = split_off("policy", arguments)  # Hydra would take it for a group
        trust, arguments = split_off_trust(arguments, GROW)
        if folder := split_off("resume", arguments)[0]:
            _resume(folder, split_off("resume", arguments)[1], plugins, trust, policy)
            return
        overrides, flags = prepare(arguments, GROW)
        request = request_for("grow", overrides, flags)
        load_plugins(plugins)
        values = plain(request.compose()) | {"trust": trust}
        config = GrowConfig.build(values if policy is None else values | {"policy": policy})

        from esper.cli.grow_on_task import grow_on_task  # loads torch

        grow_on_task(config, [each.partition("=")[0].lstrip("+") for each in overrides])


def _resume(
    folder: str, arguments: list[str], plugins: str | None, trust: list[str], policy: str | None
) -> None:
    trust += filter(None, [split_off(key, arguments)[0] for key in CODE_KEYS])
    device, arguments = split_off("device", arguments)
    keys = [each.partition("=")[0].lstrip("+") for each in arguments] + ["policy"] * bool(policy)
    if fixed := [key for key in keys if key not in CODE_KEYS]:
        raise ConfigError(f"A run goes on with its own settings, so leave out {fixed[0]}.")
    load_plugins(plugins)

    from esper.cli.grow_on_task import resume_on_task  # loads torch

    resume_on_task(full_path(folder), {"trust": trust, "device": device})


if __name__ == "__main__":
    main()

"""The `esper-eval` command tests a trained module-adding policy against baseline policies."""

import sys

import esper
from esper.cli.arguments import EVAL, prepare, split_off, split_off_trust
from esper.cli.config_files import request_for
from esper.cli.errors import short_errors
from esper.cli.help import eval_help
from esper.cli.settings import load_plugins, typed_values
from esper.config.presets import plain
from esper.errors import ConfigError
from esper.files import full_path


def main() -> None:
    """Run `esper-eval` with the arguments in `sys.argv`."""
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(eval_help(), end="")
        return
    with short_errors():
        plugins, arguments = split_off("plugins", sys.argv[1:])
        trust, arguments = split_off_trust(arguments, EVAL)
        runs, arguments = _several_runs(arguments)
        request = request_for("eval", *prepare(arguments, EVAL))
        load_plugins(plugins)
        typed = typed_values(plain(request.compose()), request.overrides)
        typed |= {"run": runs} if runs else {}
        if not typed.get("run"):
            raise ConfigError("Name the run to evaluate: esper-eval run=DIR.")
        esper.evaluate(**typed, trust=trust)


def _several_runs(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return the folders in `run=A run=B` or `run=[A,B]`, if several, and the other arguments."""
    runs: list[str] = []
    for value in (each.partition("=")[2] for each in arguments if each.startswith("run=")):
        is_list = value.startswith("[") and not full_path(value).exists()
        runs += (
            [each.strip(" '\"") for each in value.strip("[]").split(",")] if is_list else [value]
        )
    if len(runs) < 2 and not any(each.startswith("run=[") for each in arguments):
        return [], arguments
    return runs, split_off("run", arguments)[1]


if __name__ == "__main__":
    main()

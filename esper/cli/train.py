"""The `esper-train` command."""

import sys
from functools import partial

from esper.cli.account import Sweep, accounting_for
from esper.cli.arguments import TRAIN, prepare, split_off, unswept_keys
from esper.cli.faults import short_errors, stopping_on_sigterm
from esper.cli.flags import request_for
from esper.cli.help import train_help
from esper.cli.jobs import Invocation, launch, run_job
from esper.cli.planning import plan_sweep
from esper.cli.plugins import load_plugins
from esper.cli.resuming import resume_from_command
from esper.cli.showing import job_as_yaml
from esper.cli.trust import split_off_trust


def main() -> None:
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(train_help(), end="")
        return
    with short_errors(), stopping_on_sigterm():
        plugins, arguments = split_off("plugins", sys.argv[1:])
        trust, arguments = split_off_trust(arguments, TRAIN)
        request = request_for("config", *prepare(arguments, TRAIN))
        invocation = Invocation(["esper-train", *sys.argv[1:]], plugins, trust)
        load_plugins(plugins)
        if split_off("resume", request.overrides)[0]:
            resume_from_command(request, invocation)
            return
        if text := job_as_yaml(request, plugins, trust):
            print(text, end="")
            return
        unswept = ",".join(unswept_keys(request.overrides))
        naming = f"hydra.job.config.override_dirname.exclude_keys=[{unswept}]"
        with accounting_for(Sweep(partial(plan_sweep, plugins=plugins), invocation.unsaved)):
            arguments = [naming, *request.overrides, *request.flags_for_hydra()]
            launch(arguments, partial(run_job, invocation=invocation))


if __name__ == "__main__":
    main()

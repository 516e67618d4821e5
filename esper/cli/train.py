"""The `esper-train` command trains a policy, runs a sweep, or resumes either."""

import sys
from functools import partial

from esper.cli.arguments import TRAIN, prepare, split_off, split_off_trust, unswept_keys
from esper.cli.config_files import request_for
from esper.cli.errors import short_errors, stopping_on_sigterm
from esper.cli.help import train_help
from esper.cli.jobs import Invocation, launch, run_job
from esper.cli.resuming import resume_from_command
from esper.cli.settings import for_printing, load_plugins
from esper.cli.sweeps import Sweep, plan_sweep, reporting_unfinished_jobs


def main() -> None:
    """Run `esper-train` with the arguments in `sys.argv`."""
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
        request = for_printing(request, plugins, trust)
        unswept = ",".join(unswept_keys(request.overrides))
        naming = f"hydra.job.config.override_dirname.exclude_keys=[{unswept}]"
        with reporting_unfinished_jobs(
            Sweep(partial(plan_sweep, plugins=plugins), invocation.unsaved)
        ):
            arguments = [naming, *request.overrides, *request.flags_for_hydra()]
            launch(arguments, partial(run_job, invocation=invocation))


if __name__ == "__main__":
    main()

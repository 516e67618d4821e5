"""This is the benchmark that `make bench` runs. It needs an idle machine, and data in $ESPER_DATA.

It prints two tables: Esper's targets for speed, and the time that each interface takes.
"""

import argparse
import os
import pkgutil
import sys
import time
from contextlib import redirect_stdout

import torch
from joblib import cpu_count

from esper.workers.base import MALLOC
from experiments.benchmarks.timing import Options
from experiments.tables import print_head, print_row

# Each table's cases, by module. A module is imported only if one of its cases is chosen.
TABLES = {
    "targets": {
        "growing": "cnns compiled_cnns other_models first_batch peak_memory",
        "zoos": "zoo standard",
        "callbacks": "lightning hugging_face",
        "rounds": "ungrown three_seeds",
    },
    "interfaces": {
        "growing": "grow attach subnetwork exports",
        "callbacks": "lightning hugging_face",
        "commands": "esper_grow esper_eval esper_report gymnasium recorded",
    },
    "extras": {
        "rounds": "compiled kernel accuracy count workers overhead scale help_time memory "
        "main_job main_job_time"
    },
}
MODULES = {
    table: {case: module for module, cases in modules.items() for case in cases.split()}
    for table, modules in TABLES.items()
}
VERDICTS = {True: "met", False: "**missed**", None: ""}


def print_cases(modules: dict[str, str], options: Options) -> None:
    """Measure some cases, and print each row of their table as soon as it is known."""
    table = sys.stdout
    print_head(["case", "measured", "target", "verdict"], table)
    with redirect_stdout(sys.stderr):  # trainers print their progress
        for case, module in modules.items():
            started = time.perf_counter()
            for row in pkgutil.resolve_name(f"{__package__}.{module}:{case}")(options):
                print_row([row.case, row.measured, row.target, VERDICTS[row.met]], table)
            print(f"  {case} took {time.perf_counter() - started:.0f} s")
    print()


def main(only: list[str], **options: object) -> None:
    """Print the tables and the single cases that `only` names."""
    torch.set_num_threads(cpu_count())
    single = set(only) - set(TABLES)
    for table, modules in MODULES.items():
        if chosen := {c: m for c, m in modules.items() if table in only or c in single}:
            print_cases(chosen, Options(**options))
            single -= set(chosen)


if __name__ == "__main__":
    if not MALLOC.keys() <= os.environ.keys():  # every side gets the allocator of Esper's workers
        os.execve(sys.executable, sys.orig_argv, MALLOC | os.environ)
    names = dict.fromkeys([*TABLES, *(case for cases in MODULES.values() for case in cases)])
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=names, default=["targets", "interfaces"])
    add("--repeats", type=int, default=3)
    add("--models", default="", help="time only models whose names match this regular expression")
    add("--length", type=float, default=1.0, help="a factor on the length of runs on users' models")
    add("--share", type=float, help="of each zoo model's own budget, to train it for")
    main(**vars(parser.parse_args()))

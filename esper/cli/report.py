"""The `esper-report` command ranks the training runs in a folder by their scores."""

import argparse

import esper
from esper.cli.errors import short_errors


def main() -> None:
    """Run `esper-report` with the arguments in `sys.argv`."""
    parser = argparse.ArgumentParser(
        prog="esper-report",
        description="Rank the runs under a folder, and say what difference each swept key made.",
    )
    parser.add_argument("folder", metavar="DIR", help="a run, a sweep, or a folder of them")
    folder = parser.parse_args().folder
    with short_errors():
        esper.report(folder)


if __name__ == "__main__":
    main()

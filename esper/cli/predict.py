"""The `esper-predict` command applies a model from `esper-grow` to new rows or images."""

import argparse

from esper.cli.errors import short_errors
from esper.files import full_path


def main() -> None:
    """Run `esper-predict` with the arguments in `sys.argv`."""
    parser = argparse.ArgumentParser(
        prog="esper-predict",
        description="Write a CSV file with a prediction for every row or image, in their order.",
    )
    parser.add_argument("run", metavar="RUN", help="a folder that esper-grow wrote")
    parser.add_argument(
        "input", metavar="INPUT", help="a table; or an image, a folder of images or an .npz file"
    )
    parser.add_argument(
        "--out",
        metavar="FILE",
        default="predictions.csv",
        help="the file to write, which must not exist (default: %(default)s)",
    )
    parser.add_argument(
        "--decimal", choices=("point", "comma"), help="the decimal mark of a number such as 1.234"
    )
    parser.add_argument(
        "--day-first",
        "--day_first",
        choices=("true", "false"),
        help="whether 01/02/2024 is in February",
    )
    given = parser.parse_args()
    day_first = None if given.day_first is None else given.day_first == "true"
    with short_errors():
        from esper.cli.predicting import write_predictions  # loads torch

        run, source, out = map(full_path, (given.run, given.input, given.out))
        write_predictions(run, source, out, given.decimal, day_first)


if __name__ == "__main__":
    main()

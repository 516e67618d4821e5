"""This module times the sides of a comparison in turn, and makes a table's row of the result."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

Pairs = Sequence[Sequence[float]]  # for each try, Esper's figure and then the baseline's


@dataclass(frozen=True)
class Options:
    """Holds the benchmark's command-line options, which every case is given."""

    repeats: int
    models: str
    length: float
    share: float | None

    def chosen(self, names: Iterable[str]) -> list[str]:
        """Return those of some models' names that `--models` selects."""
        return [name for name in names if re.search(self.models, name)]


class Row(NamedTuple):
    """Holds one row of a table. Without a target, `met` is None."""

    case: str
    measured: str
    target: str = ""
    met: bool | None = None


def seconds_of(function: Callable[..., object], *arguments: object, **keywords: object) -> float:
    """Call a function, and return the wall time that it took."""
    started = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - started


def in_turn(repeats: int, *sides: Callable[[], float]) -> list[list[float]]:
    """Call each side in turn, `repeats` times over, and return the figures of each turn."""
    return [[side() for side in sides] for _ in range(repeats)]


def in_fresh_process(module: str, name: str, **arguments: object) -> Any:
    """Run a function of one of the benchmark's modules in a new process, and return its result."""
    result = json.loads(subprocess.check_output(command_for(module, name, **arguments)))
    print(f"  {name} {arguments}: {result}", file=sys.stderr, flush=True)
    return result


def command_for(module: str, name: str, **arguments: object) -> list[str]:
    """Return the command that calls such a function, and prints its result as JSON."""
    return [sys.executable, "-m", f"{__package__}.{module}", name, json.dumps(arguments)]


def spread(values: Sequence[float], form: str = ".2f") -> str:
    """Format the median of some values, with their range if there are several."""
    extremes = f" ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else ""
    return f"{median(values):{form}}{extremes}"


def duration(case: str, repeats: int, side: Callable[[], float]) -> Row:
    """Return the row for the seconds of something that has no baseline."""
    return Row(case, f"{spread([side() for _ in range(repeats)])} s")


def cost(case: str, pairs: Pairs, most: float | None = None, unit: str = "s") -> Row:
    """Return the row for Esper's time or memory, as a multiple of a baseline's."""
    ratios = [ours / theirs for ours, theirs in pairs]
    measured = f"{spread(ratios)} ×; {_medians(pairs, '.2f')} {unit}"
    if most is None:
        return Row(case, measured)
    return Row(case, measured, f"at most {most:g} ×", median(ratios) <= most)


def speed(case: str, pairs: Pairs, least: float) -> Row:
    """Return the row for Esper's examples a second, as a multiple of a baseline's."""
    ratios = [ours / theirs for ours, theirs in pairs]
    measured = f"{spread(ratios)} × as fast; {_medians(pairs, ',.0f')} examples a second"
    return Row(case, measured, f"at least {least:g} ×", median(ratios) >= least)


def _medians(pairs: Pairs, form: str) -> str:
    return " against ".join(f"{median(side):{form}}" for side in zip(*pairs, strict=True))

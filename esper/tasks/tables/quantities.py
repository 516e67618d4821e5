"""This module parses numbers, dates and times as people write them, and refuses unclear ones."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NoReturn

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from esper.errors import ConfigError
from esper.tasks.tables.dates import ORDERS, Moment, likely_orders, possible_orders, read_moment
from esper.tasks.tables.durations import DURATION, is_pair, reading_of_pairs, seconds_in
from esper.tasks.tables.numerals import DIGITS, Number, read_number
from esper.tasks.tables.reading import Table

GAPS = ("", "na", "n/a", "#n/a", "nan", "<na>", "null", "none", "?", "-", ".")
SPREADSHEET_ERRORS = ("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!")
MARKS_FOR_GAPS = ("--", "---", "–", "—", "..", "...", "??", "n.a.", "n.a", "\\n")
# These stand for a gap only among numbers or dates; elsewhere they may be a class or a category.
WORDS_FOR_GAPS = ("unknown", "missing", "not available", "nat", *MARKS_FOR_GAPS)
SAMPLE = 500  # cells that are enough to tell what a column holds
FEWEST_DIFFERENT = 25  # numbers among words; fewer may be the names of categories

POINT_OR_THOUSANDS = r"[-+]?[1-9]\d{0,2}\.\d{3}"
MONEY_WITH_POINTS = ("$", "US$", "£", "¥", "₹")  # in which a comma separates thousands
ISO_DATE = r"\d{4}-\d\d-\d\d(?:[ T]\d\d:.+)?"
TYPOGRAPHY = str.maketrans("−–\u2019\u2032\u201d", "--''\"")

Kind = Literal["numbers", "dates", "times"]


class OddCellError(ConfigError):
    """This error is raised for a cell that is not like the numbers or dates around it."""


@dataclass(frozen=True)
class Notation:
    """This holds what a user has said about how a table writes its numbers, dates and gaps."""

    decimal: str | None = None
    day_first: bool | None = None
    missing: Sequence[str] = ()


@dataclass(frozen=True)
class Quantities:
    """This is a parsed column: numbers, days since 1970 or seconds, with NaN for a missing one."""

    values: "pd.Series[float]"
    kind: Kind
    unit: str = ""
    decimal: str | None = None  # the mark, if the column or the user has shown it
    order: str | None = None  # of a date's fields, if it matters


@dataclass(frozen=True)
class Habits:
    """This holds how the training table was written, which settles doubts about new rows."""

    decimals: Mapping[str, str] = field(default_factory=dict)  # by column
    orders: Mapping[str, str] = field(default_factory=dict)
    separator: str = ""


@dataclass(frozen=True)
class Parser:
    """This parses the columns of one table, whose other columns may settle a doubt about one."""

    table: Table
    notation: Notation
    setting: str = "task.{}={}"  # how the user gives a value for a field of the notation
    remedy: str = ""  # what else the user can do about an odd cell
    training: Habits = field(default_factory=Habits)

    def is_missing(self, cells: "pd.Series[str]") -> "pd.Series[bool]":
        """Flag the cells that stand for a missing number or date, such as `NA` or `unknown`."""
        own = [each.strip().lower() for each in self.notation.missing]
        return cells.str.lower().isin([*GAPS, *SPREADSHEET_ERRORS, *WORDS_FOR_GAPS, *own])

    def quantities(self, cells: "pd.Series[str]", kind: Kind | None) -> Quantities:
        """Parse a column of the `kind` that most of its cells have, or else of numbers."""
        if kind in ("dates", "times"):
            return self.dates(cells) if kind == "dates" else self.times(cells)
        try:
            return self.numbers(cells)
        except OddCellError:  # several units are no fault if all are of time, as `90 min` and `2 h`
            if not all(map(_match_duration, cells[~self.is_missing(cells)].unique())):
                raise
        return self.times(cells)

    def numbers(self, cells: "pd.Series[str]", unit: str | None = None) -> Quantities:
        """Parse a column of numbers that share one unit, which must be `unit` if that is given."""
        places, distinct = _distinct(cells)
        values, present = as_numbers(distinct), distinct
        is_plain = not np.isnan(values.to_numpy()).any()
        if self.notation.missing or not is_plain:
            missing = self.is_missing(distinct)
            values, present = values.mask(missing), distinct[~missing]
            is_plain = values[~missing].notna().all()
        if present.empty or (
            is_plain and unit != "%" and not self._may_have_thousands(present, cells)
        ):
            mark = "point" if (values % 1).any() else self.notation.decimal
            return Quantities(_spread(values, places, cells), "numbers", decimal=mark)
        written = {cell: read_number(_plain(cell)) for cell in present}
        found = {cell: number for cell, number in written.items() if number and number.readings}
        for cell in (cell for cell in written if cell not in found):
            self._refuse(cells, cell, "numbers", "Write them as in -1234.5")
        units = {cell: number.unit for cell, number in found.items()}
        usual = Counter(units.values()).most_common(1)[0][0] if unit is None else unit
        allowed = {usual, ""} if unit and unit != "%" else {usual}  # 12% may have become 0.12
        for cell in (cell for cell in units if units[cell] not in allowed):
            held = f"numbers in {usual}" if usual else "plain numbers"
            self._refuse(cells, cell, held, "Give them all the same unit")
        mark = self._decimal_mark(cells, found)
        numbers = {cell: number.value(mark) for cell, number in found.items()}
        for cell in (cell for cell in numbers if not np.isfinite(numbers[cell])):
            self._refuse(cells, cell, "numbers", "Write a finite one")
        return Quantities(_spread(distinct.map(numbers), places, cells), "numbers", usual, mark)

    def dates(self, cells: "pd.Series[str]") -> Quantities:
        """Parse a column of dates, which share the order of their day, month and year."""
        places, distinct = _distinct(cells)
        is_iso, missing = distinct.str.fullmatch(ISO_DATE), self.is_missing(distinct)
        days = as_days(distinct.where(is_iso & ~missing), "ISO8601")
        others = distinct[days.isna() & ~missing]
        found = {cell: moment for cell in others if (moment := read_moment(_plain(cell)))}
        order = self._order(cells, found)
        if found:
            read = {cell: moment.days(order or ORDERS[0]) for cell, moment in found.items()}
            days[others.index] = others.map(read).astype(float)
        for cell in distinct[days.isna() & ~missing]:
            self._refuse(cells, cell, "dates", "Write them as in 2024-01-31")
        return Quantities(_spread(days, places, cells), "dates", order=order)

    def times(self, cells: "pd.Series[str]", pairs: str = "") -> Quantities:
        """Parse a column of durations or times of day. `pairs` is how training read 12:30."""
        places, distinct = _distinct(cells)
        present, advice = distinct[~self.is_missing(distinct)], "Write them all as in 1:30:00"
        found = {cell: match for cell in present if (match := _match_duration(cell))}
        doubtful = [cell for cell in found if is_pair(found[cell])]
        if doubtful and not pairs:
            pairs = reading_of_pairs(found.values()) or ""
            if not pairs:
                self._refuse(cells, doubtful[0], "times in several forms", advice)
        seconds = {cell: seconds_in(match, pairs) for cell, match in found.items()}
        for cell in present:
            if np.isnan(seconds.get(cell, np.nan)):
                self._refuse(cells, cell, "times", advice)
            if pairs == "n:nn" and not is_pair(found[cell]):
                self._refuse(cells, cell, "times such as 12:30", "Write them all in that form")
        return Quantities(_spread(distinct.map(seconds), places, cells), "times", pairs)

    def _may_have_thousands(self, plain: "pd.Series[str]", cells: "pd.Series[str]") -> bool:
        """Return whether the points in a column of plain numbers may be separating thousands."""
        if self.table.is_typed(str(cells.name)):
            return False
        pointed = [cell for cell in plain.tolist() if "." in cell]
        return bool(pointed) and all(re.fullmatch(POINT_OR_THOUSANDS, cell) for cell in pointed)

    def _decimal_mark(self, cells: "pd.Series[str]", found: dict[str, Number]) -> str | None:
        """Return a column's decimal mark, which a cell such as 1,234 needs."""
        marks = _marks_shown(found.values())
        doubtful = [cell for cell in found if found[cell].is_doubtful]
        if (mark := _only(marks) or self.notation.decimal) or not doubtful:
            return mark
        if not marks and (usual := self._usual_mark(str(cells.name), found, doubtful)):
            return usual
        readings = found[doubtful[0]].readings
        point, comma = (self.setting.format("decimal", mark) for mark in DIGITS)
        raise ConfigError(
            f"In the column {cells.name!r}, {where(cells, doubtful[0])}. Add {point} if that is "
            f"{readings['point']:g}, or {comma} if it is {readings['comma']:g}."
        )

    def _usual_mark(self, name: str, found: dict[str, Number], doubtful: list[str]) -> str | None:
        """Return the mark that training, the unit, other columns or the file's kind imply."""
        separator, shown = self.table.separator, self._marks_in_table
        has_comma, trained = any("," in cell for cell in doubtful), self.training.decimals
        known = trained.get(name) or _only(set(trained.values()))
        is_saved_otherwise = (separator == ";") != (self.training.separator == ";")
        is_saved_otherwise &= bool(separator) and self.table.cells.shape[1] > 1
        if known and not is_saved_otherwise and shown <= set(trained.values()):
            return known
        if has_comma and found[doubtful[0]].unit.startswith(MONEY_WITH_POINTS):
            return "point"
        if mark := _only(shown):
            return None if (mark, separator, has_comma) == ("comma", ",", False) else mark
        # Three decimals in every cell are a program's habit; 1.234 beside 950 is in doubt.
        is_fixed = all(re.fullmatch(POINT_OR_THOUSANDS, cell) for cell in found)
        return "point" if is_fixed and separator not in ("", ";") and known != "comma" else None

    def _samples(self, kind: Kind) -> Iterator[list[str]]:
        """Yield some cells of each of the table's columns of one kind that are stored as text."""
        for name, cells in self.table.cells.items():
            if not self.table.is_typed(name):
                some = sample(cells[~self.is_missing(cells)])
                if likely_kind(some)[0] == kind:
                    yield list(map(_plain, set(some)))

    @cached_property
    def _marks_in_table(self) -> set[str]:
        """Return the decimal marks that the table's numeric columns show beyond doubt."""
        cells = (cell for some in self._samples("numbers") for cell in some)
        return _marks_shown(filter(None, map(read_number, cells)))

    @cached_property
    def _orders_in_table(self) -> set[str]:
        """Return the orders that the table's columns of dates show."""
        columns = (list(filter(None, map(read_moment, some))) for some in self._samples("dates"))
        shown = ((each, possible_orders(each)) for each in columns)
        return set(filter(None, (_only(likely_orders(each, all_) or all_) for each, all_ in shown)))

    def _order(self, cells: "pd.Series[str]", found: dict[str, Moment]) -> str | None:
        """Return the order of a column's dates such as 01/02/24, or None if it has none of them."""
        moments, day_first = found.values(), self.notation.day_first
        if not (orders := possible_orders(moments)):
            first = min(found, key=lambda cell: len(found[cell].readings))
            other = next(c for c in found if min(found[first].readings) not in found[c].readings)
            raise ConfigError(
                f"In the column {cells.name!r}, {where(cells, first)}, but "
                f"{where(cells, other)}. Write all the dates as in 2024-01-31."
            )

        def doubtful() -> Iterator[str]:
            return (c for c in found if len({found[c].readings[each] for each in orders}) > 1)

        def hints() -> Iterator[set[str]]:
            if day_first is not None:
                yield {"dmy"} if day_first else {"mdy", "ymd"}
            trained = self.training.orders
            if cells.name in trained and self._orders_in_table <= set(trained.values()):
                yield {trained[str(cells.name)]}
            yield likely_orders(moments, orders)
            if all(re.search(r"(?<![\d:])\d\d?\. ?\d\d?\.", cell) for cell in doubtful()):
                yield {"dmy", "ymd"}  # no country writes the month first with points
            yield self._orders_in_table
            if day_first is False:
                yield {"mdy"}

        if not any(doubtful()):
            return _only(orders)
        for hint in hints():
            orders = orders & hint or orders
            if len(orders) == 1:
                return min(orders)
        cell = next(doubtful())
        ways = {order == "dmy": found[cell].readings[order] for order in sorted(orders)[::-1]}
        choices = (
            f"{self.setting.format('day_first', str(way).lower())} if that is {ways[way]}"
            for way in sorted(ways, reverse=True)
        )
        raise ConfigError(
            f"In the column {cells.name!r}, {where(cells, cell)}. Add {', or '.join(choices)}. "
            "Otherwise write the dates as in 2024-01-31."
        )

    def _refuse(self, cells: "pd.Series[str]", cell: str, held: str, advice: str) -> NoReturn:
        raise OddCellError(
            f"The column {cells.name!r} holds {held}, but {where(cells, cell)}. "
            f"{advice}, and leave a missing one empty{self.remedy}."
        )


def as_numbers(cells: "pd.Series[str]") -> "pd.Series[float]":
    """Parse cells as plain numbers, with NaN for any that is not a finite number."""
    values = pd.to_numeric(cells.to_numpy(object), errors="coerce").astype(float)
    return pd.Series(np.where(np.isfinite(values), values, np.nan), cells.index, name=cells.name)


def sample(cells: "pd.Series[str]") -> "pd.Series[str]":
    """Return a few hundred cells from all over a column, at the same places for equal lengths."""
    return cells.iloc[np.linspace(0, len(cells) - 1, min(len(cells), SAMPLE), dtype=int)]


def likely_kind(present: "pd.Series[str]") -> tuple[Kind | None, float]:
    """Return the kind of quantity that a column holds, if any, and the share of cells that are one.

    That takes half of the cells, or nearly all of the different ones, beside a word that repeats.
    """
    counts, cells, different = Counter(sample(present).tolist()), Counter[Kind](), Counter[Kind]()
    numbers = {cell: number for cell in counts if (number := read_number(_plain(cell)))}
    usual = Counter(numbers[cell].unit for cell in counts.elements() if cell in numbers)
    # Several words after a number are a unit only if cells share them, as addresses do not.
    shared = {unit for unit in usual if " " not in unit or 2 * usual[unit] >= usual.total()}
    for cell, count in counts.items():
        for kind in _kinds_of(cell, cell in numbers and numbers[cell].unit in shared):
            cells[kind] += count
            different[kind] += 1
    for kind, count in cells.most_common(1):
        is_varied = different[kind] >= max(FEWEST_DIFFERENT, 0.9 * len(counts))
        if 2 * count >= counts.total() or is_varied:
            return kind, count / counts.total()
    return None, 0.0


def _kinds_of(cell: str, is_number: bool) -> list[Kind]:
    """Return what a cell could be. `45m` is a number, unless it stands beside a `1h 30m`."""
    if re.fullmatch(ISO_DATE, cell) or read_moment(_plain(cell)):
        may_be_number = re.fullmatch(r"\d+(?:\.\d+)?", cell)  # 20240318, unless all are such dates
        return ["dates", "numbers"] if may_be_number else ["dates"]
    matches: dict[Kind, object] = {"numbers": is_number, "times": _match_duration(cell)}
    return [kind for kind, match in matches.items() if match]


def where(cells: "pd.Series[str]", cell: str) -> str:
    """Say which row first has a cell, for a message."""
    return f"row {cells.index[(cells == cell).argmax()]} has {cell[:60]!r}"


def _distinct(cells: "pd.Series[str]") -> tuple[NDArray[np.intp], "pd.Series[str]"]:
    places, distinct = pd.factorize(cells)
    return places, pd.Series(distinct, dtype="string")


def _spread(
    values: "pd.Series[float]", places: NDArray[np.intp], cells: "pd.Series[str]"
) -> "pd.Series[float]":
    """Return each cell's value, given the distinct cells' values and each cell's place there."""
    return pd.Series(values.to_numpy(float, na_value=np.nan)[places], cells.index, name=cells.name)


def _plain(cell: str) -> str:
    """Replace typographic spaces, digits, dashes and apostrophes with those of ASCII."""
    if cell.isascii():
        return cell
    return unicodedata.normalize("NFKC", cell).translate(TYPOGRAPHY)


def _match_duration(cell: str) -> re.Match[str] | None:
    return DURATION.fullmatch(_plain(cell))


def _marks_shown(numbers: Iterable[Number]) -> set[str]:
    """Return the decimal marks of those numbers that can be read by one mark only."""
    return {mark for each in numbers if len(each.readings) == 1 for mark in each.readings}


def _only(choices: set[str]) -> str | None:
    return min(choices) if len(choices) == 1 else None


def as_days(cells: "pd.Series[str]", form: str) -> "pd.Series[float]":
    """Parse dates in one of pandas' formats as days since 1970, with NaN for any other cell."""
    moments = pd.to_datetime(cells, format=form, utc=True, errors="coerce")
    return (moments - pd.Timestamp(0, tz="UTC", unit="s")) / pd.Timedelta(days=1)

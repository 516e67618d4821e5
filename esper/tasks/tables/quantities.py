"""This module parses numbers, dates and times as people write them, and refuses unclear ones."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NoReturn

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from esper.errors import ConfigError
from esper.tasks.tables.durations import DURATION, is_pair, reading_of_pairs, seconds_in
from esper.tasks.tables.reading import Table
from esper.tasks.tables.workbooks import POINT_OR_THOUSANDS

GAPS = ("", "na", "n/a", "#n/a", "nan", "<na>", "null", "none", "?", "-", ".")
SPREADSHEET_ERRORS = ("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!")
# These stand for a gap only among numbers or dates; elsewhere they may be a class or a category.
WORDS_FOR_GAPS = (
    *("unknown", "missing", "not available", "n.a.", "n.a", "nat", "\\n"),
    *("--", "---", "–", "—", "..", "...", "??"),
)
SAMPLE = 500  # cells that are enough to tell what a column holds
FEWEST_DIFFERENT = 25  # numbers among words; fewer may be the names of categories

_CURRENCY = "$¢-¥฿₠-₿"
NUMBER = re.compile(
    rf"(?P<bracket>\()?(?P<sign>[-+])? ?(?P<before>[A-Z]{{0,2}}[{_CURRENCY}]|[A-Z]{{3}} |Rs\.?)? ?"
    r"(?P<late_sign>[-+])?(?P<digits>\d(?:[\d.,' ]*\d)?\.?|[.,]\d+)(?P<exponent>[eE][-+]?\d+)? ?"
    rf"(?P<after>(?:[%‰°/.{_CURRENCY}]|[^\W\d_]){{1,12}}[23]?)?(?P<last_sign>-)?(?(bracket)\))"
)
DIGITS = {  # by the decimal mark; 1,23,456 is how India groups them
    "point": re.compile(r"(\d*|[1-9]\d{0,2}(?:,\d\d|[,' ]\d{3})*[,' ]\d{3})(?:\.(\d*))?"),
    "comma": re.compile(r"(\d*|[1-9]\d{0,2}(?:[.' ]\d{3})+)(?:,(\d+))?"),
}

ISO_DATE = r"\d{4}-\d\d-\d\d(?:[ T]\d\d:.+)?"
MONTH = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_DAY, _YEAR = r"\d\d?(?:st|nd|rd|th)?", r"(?:\d\d){1,2}"
DATE = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(?:(?P<year_first>\d{4}[-/.]\d\d?[-/.]\d\d?|(?:19|20)\d\d[-/](?:0[1-9]|1[0-2]))"
    r"|(?!\d\.\d\d?\.\d\d\b|\d\d\.\d\.\d\d\b)"  # a version, such as 1.2.10
    rf"(?P<first>\d\d?)(?P<mark>[-/.])(?P<second>\d\d?)(?P=mark)(?P<year>{_YEAR})"
    rf"|(?P<named>{_DAY}\.?[-/ ]?{MONTH}|{MONTH}[-/ ]{_DAY}(?!\d)|{MONTH}(?=[- ]\d{{4}}))"
    rf",?[-/ ]?(?P<named_year>{_YEAR}))"
    r"(?:,?[ T](?P<time>\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?"
    r"(?: ?(?:Z|UTC|GMT|[-+][\d:]+))?))?",
    re.IGNORECASE,
)
FIRST_YEAR_OF_LAST_CENTURY = 69  # for a year of two digits, as in POSIX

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
    day_first: bool | None = None


@dataclass(frozen=True)
class Parser:
    """This parses the columns of one table, whose other columns may settle a doubt about one."""

    table: Table
    notation: Notation
    setting: str = "task.{}={}"  # how the user gives a value for a field of the notation
    remedy: str = ""  # what else the user can do about an odd cell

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
        if present.empty or (is_plain and unit != "%" and not self._may_have_thousands(present)):
            return Quantities(_spread(values, places, cells), "numbers")
        written = {cell: _match_number(cell) for cell in present}
        found = {cell: match for cell, match in written.items() if match and _readings(match)}
        for cell in (cell for cell in written if cell not in found):
            self._refuse(cells, cell, "numbers", "Write them as in -1234.5")
        units = {cell: _unit(match) for cell, match in found.items()}
        usual = Counter(units.values()).most_common(1)[0][0] if unit is None else unit
        allowed = {usual, ""} if unit and unit != "%" else {usual}  # 12% may have become 0.12
        for cell in (cell for cell in units if units[cell] not in allowed):
            held = f"numbers in {usual}" if usual else "plain numbers"
            self._refuse(cells, cell, held, "Give them all the same unit")
        mark = self._decimal_mark(cells, found)
        numbers = {cell: _value(match, mark) for cell, match in found.items()}
        for cell in (cell for cell in numbers if not np.isfinite(numbers[cell])):
            self._refuse(cells, cell, "numbers", "Write a finite one")
        return Quantities(_spread(distinct.map(numbers), places, cells), "numbers", usual)

    def dates(self, cells: "pd.Series[str]", day_first: bool | None = None) -> Quantities:
        """Parse a column of dates. `day_first` is the order to assume if nothing else tells it."""
        places, distinct = _distinct(cells)
        is_iso, missing = distinct.str.fullmatch(ISO_DATE), self.is_missing(distinct)
        days = as_days(distinct.where(is_iso & ~missing), "ISO8601")
        others = distinct[days.isna() & ~missing]
        found = {cell: match for cell in others if (match := DATE.fullmatch(_plain(cell)))}
        day_first = self._day_is_first(cells, found, day_first)
        spelled = {cell: _year_first(match, day_first) for cell, match in found.items()}
        if spelled:
            days[others.index] = as_days(others.map(spelled), "mixed")
        for cell in distinct[days.isna() & ~missing]:
            self._refuse(cells, cell, "dates", "Write them as in 2024-01-31")
        return Quantities(_spread(days, places, cells), "dates", day_first=day_first)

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

    def _may_have_thousands(self, plain: "pd.Series[str]") -> bool:
        """Return whether the points in a column of plain numbers may be separating thousands."""
        if not (self.table.separator or self.table.has_text_numbers):
            return False
        pointed = [cell for cell in plain.tolist() if "." in cell]
        return bool(pointed) and all(re.fullmatch(POINT_OR_THOUSANDS, cell) for cell in pointed)

    def _decimal_mark(self, cells: "pd.Series[str]", found: dict[str, re.Match[str]]) -> str:
        """Return the mark by which to read a column's ambiguous cells, such as 1,234."""
        doubtful = [cell for cell in found if len(set(_readings(found[cell]).values())) > 1]
        if not doubtful:
            return "point"
        if len(marks := _marks_shown(found.values())) == 1:
            return marks.pop()
        if self.notation.decimal:
            return self.notation.decimal
        has_comma = any("," in cell for cell in doubtful)
        if not marks and (usual := self._usual_mark(has_comma)):
            return usual
        readings = _readings(found[doubtful[0]])
        point, comma = (self.setting.format("decimal", mark) for mark in DIGITS)
        raise ConfigError(
            f"In the column {cells.name!r}, {where(cells, doubtful[0])}. Add {point} if that is "
            f"{readings['point']:g}, or {comma} if it is {readings['comma']:g}."
        )

    def _usual_mark(self, has_comma: bool) -> str | None:
        """Return the mark that the file's kind and other columns imply for 1,234 or for 1.234."""
        separator, marks = self.table.separator, self._marks_in_table
        if self.table.has_text_numbers:  # its other numbers have points in every country
            return None
        if has_comma or separator == ";":
            return min(marks) if len(marks) == 1 else None
        if marks != {"comma"} or not separator:
            return "point"
        return None if separator == "," else "comma"

    @cached_property
    def _marks_in_table(self) -> set[str]:
        """Return the decimal marks that the table's numeric columns show beyond doubt."""
        marks = set()
        for _, cells in self.table.cells.items():
            if likely_kind(some := sample(cells[~self.is_missing(cells)]))[0] == "numbers":
                marks |= _marks_shown(filter(None, map(_match_number, set(some))))
        return marks

    def _day_is_first(
        self, cells: "pd.Series[str]", found: dict[str, re.Match[str]], otherwise: bool | None
    ) -> bool | None:
        """Return whether a column's dates such as 01/02/2024 begin with the day."""
        pairs = {c: (int(m["first"]), int(m["second"])) for c, m in found.items() if m["first"]}
        shown = {a > 12: cell for cell, (a, b) in pairs.items() if max(a, b) > 12}
        if len(shown) > 1:
            raise ConfigError(
                f"In the column {cells.name!r}, {where(cells, shown[True])}, but "
                f"{where(cells, shown[False])}. Write all the dates as in 2024-01-31."
            )
        for order in (*shown, self.notation.day_first):
            if order is not None:
                return order
        doubtful = [cell for cell, (a, b) in pairs.items() if a != b]
        if doubtful and all(found[cell]["mark"] == "." for cell in doubtful):
            return True  # no country writes the month first with points
        if doubtful and otherwise is None:
            day, month = (self.setting.format("day_first", each) for each in ("true", "false"))
            raise ConfigError(
                f"In the column {cells.name!r}, {where(cells, doubtful[0])}. "
                f"Add {day} if the day comes first, or {month} if the month does."
            )
        return otherwise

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
    for cell, count in counts.items():
        for kind in _kinds_of(cell):
            cells[kind] += count
            different[kind] += 1
    for kind, count in cells.most_common(1):
        is_varied = different[kind] >= max(FEWEST_DIFFERENT, 0.9 * len(counts))
        if 2 * count >= counts.total() or is_varied:
            return kind, count / counts.total()
    return None, 0.0


def _kinds_of(cell: str) -> list[Kind]:
    """Return what a cell could be. `45m` is a number, unless it stands beside a `1h 30m`."""
    if DATE.fullmatch(_plain(cell)) or re.fullmatch(ISO_DATE, cell):
        return ["dates"]
    matches: dict[Kind, object] = {"numbers": _match_number(cell), "times": _match_duration(cell)}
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
    return re.sub("[−–]", "-", unicodedata.normalize("NFKC", cell)).replace("\u2019", "'")


def _match_number(cell: str) -> re.Match[str] | None:
    return NUMBER.fullmatch(_plain(cell))


def _match_duration(cell: str) -> re.Match[str] | None:
    return DURATION.fullmatch(_plain(cell))


def _readings(number: re.Match[str]) -> dict[str, float]:
    """Return a number's size under each decimal mark by which its digits can be read."""
    parts = {mark: pattern.fullmatch(number["digits"]) for mark, pattern in DIGITS.items()}
    return {
        mark: float(re.sub(r"\D", "", part[1]) + f".{part[2] or 0}{number['exponent'] or ''}")
        for mark, part in parts.items()
        if part
    }


def _marks_shown(numbers: Iterable[re.Match[str]]) -> set[str]:
    """Return the decimal marks of those numbers that can be read by one mark only."""
    return {mark for each in map(_readings, numbers) if len(each) == 1 for mark in each}


def _unit(number: re.Match[str]) -> str:
    return (number["before"] or "").strip() + (number["after"] or "")


def _value(number: re.Match[str], mark: str) -> float:
    readings = _readings(number)
    size = readings[mark] if mark in readings else max(readings.values())
    is_negative = number["bracket"] or "-" in number.group("sign", "late_sign", "last_sign")
    return -size if is_negative else size


def _year_first(date: re.Match[str], day_first: bool | None) -> str:
    """Rewrite a date so that it has one reading only, with a year of four digits."""
    if year := date["year"] or date["named_year"]:
        if len(year) == 2:
            year = f"{19 if int(year) >= FIRST_YEAR_OF_LAST_CENTURY else 20}{year}"
        day, month = date.group("first", "second")[:: 1 if day_first else -1]
        written = f"{date['named']} {year}" if date["named"] else f"{year}-{month:0>2}-{day:0>2}"
    else:
        written = re.sub("[/.]", "-", date["year_first"])
    return f"{written} {date['time'] or ''}".strip()


def as_days(cells: "pd.Series[str]", form: str) -> "pd.Series[float]":
    """Parse dates in one of pandas' formats as days since 1970, with NaN for any other cell."""
    moments = pd.to_datetime(cells, format=form, utc=True, errors="coerce")
    return (moments - pd.Timestamp(0, tz="UTC", unit="s")) / pd.Timedelta(days=1)

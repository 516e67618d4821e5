"""This module reads dates as people write them, in each order of their fields that is possible."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import date
from email.utils import parsedate_tz
from functools import lru_cache
from typing import NamedTuple

from esper.tasks.tables.durations import DURATION, seconds_in

ORDERS = "dmy", "mdy", "ymd"
MONTH = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
MONTHS = "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"
_YEAR = r"(?:19|20)\d\d"
COMPACT = re.compile(rf"({_YEAR})(\d\d)(\d\d)(?:T?(\d\d)(\d\d)(\d\d)Z?|\.0|([ T]\d\d?:.+))?")
MOMENT = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?(?P<calendar>.{4,30}?)"
    r"(?:(?:,? (?:at |- )?|[T:_])"
    r"(?P<clock>\d\d?(?::\d\d(?::\d\d)?|\.\d\d\.\d\d|(?= ?[ap]\.?m))(?:[.,]\d+)?(?: ?[ap]\.?m\.?)?)"
    r" ?(?P<zone>[a-z]{1,5})? ?(?P<offset>[-+]\d\d?(?::?\d\d)?)?"
    r"(?: \([a-z ]+\))?(?P<year> \d{4})?)?",
    re.IGNORECASE,
)
CALENDAR = re.compile(
    r"(?!\d\.\d\d?\.\d\d$|\d\d\.\d\.\d\d$)"  # a version, such as 1.2.10
    r"\d{1,4}(?P<mark>[-/.]| (?=.*\d{4})|(?<=\d{4}) ) ?\d\d?(?P=mark) ?\d{1,4}\.?"
    rf"|{_YEAR}[-/]\d\d|\d\d?[-/]{_YEAR}|\d\d\.{_YEAR}"
    rf"|(?:\d+(?:st|nd|rd|th)?(?: of |\.?[-/ ]?))?{MONTH}"
    r"(?:[-/, ']*\d+(?:st|nd|rd|th)?(?!\d)){0,2}"
)
EAST_ASIAN = re.compile(r"(\d+) ?[年년] ?(\d+) ?[月월](?: ?(\d+) ?[日일])?(?: ?\(\w\))?")
FIRST_YEAR_OF_LAST_CENTURY = 69  # for a year of two digits, as in POSIX
NO_YEAR = 2000  # for a date without one; it has a 29 February
MOST_OF_A_MONTH, SEVERAL_MONTHS = 26, 4


class Day(NamedTuple):
    """This is one reading of a date, with None for a field that is not written."""

    year: int | None
    month: int
    day: int | None

    def as_date(self) -> date:
        """Return the first day that fits."""
        year = NO_YEAR if self.year is None else self.year
        return date(year, self.month, 1 if self.day is None else self.day)

    def __str__(self) -> str:
        return " ".join(str(n) for n in (self.day, MONTHS[self.month - 1].title(), self.year) if n)


class Moment(NamedTuple):
    """This is a cell's date under each order that can read it, and its time of day in UTC."""

    readings: Mapping[str, Day]
    seconds: float

    def days(self, order: str) -> float:
        """Return the days since 1970."""
        return (self.readings[order].as_date() - date(1970, 1, 1)).days + self.seconds / 86_400


def read_moment(cell: str) -> Moment | None:
    """Return a cell's date and time, or None if it has no date."""
    if compact := COMPACT.fullmatch(cell):
        cell = compact.expand(r"\1-\2-\3 \4:\5:\6" if compact[4] else r"\1-\2-\3\7")
    if not (found := MOMENT.fullmatch(" ".join(cell.split()))):
        return None
    if not (readings := _readings(found["calendar"].lower() + (found["year"] or ""))):
        return None
    if not found["clock"]:
        return Moment(readings, 0)
    clock = DURATION.fullmatch(re.sub(r"^(\d+)\.(\d\d)\.", r"\1:\2:", found["clock"]))
    if not (clock and (seconds := seconds_in(clock, "h:mm")) <= 86_400):
        return None
    return Moment(readings, seconds - _offset(found["offset"] or found["zone"] or "Z"))


def possible_orders(moments: Collection[Moment]) -> set[str]:
    """Return the orders that can read every one of a column's dates."""
    return {order for order in ORDERS if all(order in each.readings for each in moments)}


def likely_orders(moments: Collection[Moment], orders: set[str]) -> set[str]:
    """Return those of some possible orders that tell days from years of two digits, if any do.

    Days range over the whole month. Across several months, numbers that do not are years.
    """
    ranging, monthly = set(), set()
    for order in orders:
        read = {each.readings[order] for each in moments}
        days = [each.day for each in read if each.day]
        if days and max(days) - min(days) >= MOST_OF_A_MONTH:
            ranging.add(order)
        elif not days and len({each.month for each in read}) >= SEVERAL_MONTHS:
            monthly.add(order)
    return ranging or monthly


@lru_cache(maxsize=1 << 16)
def _readings(calendar: str) -> dict[str, Day]:
    """Return the date by each order that gives one. Where the form is plain, they all agree."""
    if east := EAST_ASIAN.fullmatch(calendar):
        fields, layouts = list(filter(None, east.groups())), ["ymd"[: east.lastindex]] * 3
    elif CALENDAR.fullmatch(calendar):
        fields = re.findall(rf"\d+|{'|'.join(MONTHS)}", calendar)
        layouts = _layouts(fields)
    else:
        return {}
    readings = {}
    for order, layout in zip(ORDERS, layouts, strict=True):
        with suppress(ValueError):
            readings[order] = _day(dict(zip(layout, fields, strict=True)))
    return readings


def _layouts(fields: list[str]) -> list[str]:
    """Return what each field is, for each of the `ORDERS`."""
    shape = "".join("m" if each.isalpha() else "y" if len(each) == 4 else "n" for each in fields)
    if shape in ("nnn", "nny"):
        return list(ORDERS)
    if shape in ("nm", "mn"):  # 18-Mar and Mar-24 have either a day or a year
        return ["dm", "", "ym"] if shape == "nm" else ["my", "md", ""]
    for unknown in "mdy":  # the numbers are the fields that are still missing, in this order
        shape = shape if unknown in shape else shape.replace("n", unknown, 1)
    return [shape if sorted(shape) in (["d", "m", "y"], ["m", "y"]) else ""] * 3


def _day(fields: dict[str, str]) -> Day:
    year, month, day = fields.get("y", ""), fields["m"], fields.get("d", "")
    if len(year) not in (0, 2, 4) or len(day) > 2:
        raise ValueError(fields)
    if len(year) == 2:
        year = f"{19 if int(year) >= FIRST_YEAR_OF_LAST_CENTURY else 20}{year}"
    number = MONTHS.index(month) + 1 if month.isalpha() else int(month)
    found = Day(int(year) if year else None, number, int(day) if day else None)
    found.as_date()  # raises if the calendar has no such day
    return found


@lru_cache
def _offset(zone: str) -> int:
    """Return a zone's seconds ahead of UTC, or 0 for a name that e-mail's standard lacks."""
    if hours := re.fullmatch(r"([-+]\d\d??):?(\d\d)?", zone):
        zone = hours[1] + (hours[2] or "00")
    return (parsedate_tz(f"1 Jan 2000 00:00 {zone}") or [0])[-1] or 0

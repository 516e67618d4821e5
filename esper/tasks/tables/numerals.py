"""This module reads one cell as a number with its unit, such as `$1.2M` or `1.234,5 sq ft`."""

import re
from typing import NamedTuple

_CURRENCY = "$¢-¥฿₠-₿"
_MONEY = rf"[A-Z]{{0,2}}[{_CURRENCY}]"
_WORD = rf"(?:[%‰°/.\"{_CURRENCY}]|[^\W\d_]){{1,12}}[23]?"
NUMBER = re.compile(
    rf"(?P<bracket>\()?(?P<sign>[-+])? ?(?P<before>{_MONEY}|[A-Z]{{3}} |Rs\.?)? ?"
    r"(?P<late_sign>[-+])?(?P<digits>\d(?:[\d.,' ]*\d)?\.?|[.,]\d+)(?P<exponent>[eE][-+]?\d+)?"
    rf"(?P<after> ?{_WORD}(?: {_WORD}){{0,3}})?(?P<last_sign>-)?(?(bracket)\))"
)
DIGITS = {  # by the decimal mark; 1,23,456 is how India groups them
    "point": re.compile(r"(\d*|[1-9]\d{0,2}(?:,\d\d|[,' ]\d{3})*[,' ]\d{3})(?:\.(\d*))?"),
    "comma": re.compile(r"(\d*|[1-9]\d{0,2}(?:[.' ]\d{3})+)(?:,(\d+))?"),
}
ACCOUNTING = re.compile(rf"({_MONEY})? *(?:\((.+)\)|--?) *([%{_CURRENCY}])?")  # `$(5)`, and `$ -`
HEIGHT = re.compile(r"(\d+)(?:'| ?ft\.?(?= ?\d))[- ]?(?:(\d\d?(?:\.\d+)?) ?(?:\"|''|in\.?)?)?")
POWERS = {"k": 3, "thousand": 3, "m": 6, "million": 6, "b": 9, "bn": 9, "billion": 9}
# Elsewhere than in a sum of money, `3m`, `512B` and `300 K` have a unit, and no multiplier.
MULTIPLIER = re.compile(r"(?:[kKM]|(?i: ?(?:bn|thousand|million|billion)))\b(?!/)")
MULTIPLIER_OF_MONEY = re.compile(rf"(?i) ?(?:{'|'.join(POWERS)})\b")


class Number(NamedTuple):
    """This is a number's unit, and its value under each decimal mark by which it can be read."""

    readings: dict[str, float]
    unit: str

    @property
    def is_doubtful(self) -> bool:
        """Tell whether the value depends on the decimal mark, as that of 1,234 does."""
        return len(set(self.readings.values())) > 1

    def value(self, mark: str | None) -> float:
        """Return the value by a decimal mark, or the only one that there is."""
        return self.readings.get(mark or "", next(iter(self.readings.values())))


def read_number(cell: str) -> Number | None:
    """Return the number in a cell, if it looks like one. That of `1.2.3` has no readings."""
    if height := HEIGHT.fullmatch(cell):
        cell = f"{12 * int(height[1]) + float(height[2] or 0):g} in"
    elif (amount := ACCOUNTING.fullmatch(cell)) and (amount[1] or amount[3]):
        cell = amount.expand(r"(\1\2\3)" if amount[2] else r"\g<1>0\3")
    if not (found := NUMBER.fullmatch(cell)):
        return None
    before, after, exponent = (found[part] or "" for part in ("before", "after", "exponent"))
    is_short_scale = before or (after == "B" and not found["digits"].isdigit())
    multiplier = (MULTIPLIER_OF_MONEY if is_short_scale else MULTIPLIER).match(after)
    if multiplier and not exponent:
        exponent, after = f"e{POWERS[multiplier[0].strip().lower()]}", after[multiplier.end() :]
    sign = "-" if found["bracket"] or "-" in found.group("sign", "late_sign", "last_sign") else ""
    parts = {mark: pattern.fullmatch(found["digits"]) for mark, pattern in DIGITS.items()}
    readings = {
        mark: float(sign + re.sub(r"\D", "", part[1]) + f".{part[2] or 0}{exponent}")
        for mark, part in parts.items()
        if part
    }
    singular = re.sub(r"(?:(?<=ch)es|(?<=[a-z]{2})s)\b|\.", "", after) if after else ""
    return Number(readings, before.strip() + singular.strip())

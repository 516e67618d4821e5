"""This module reads durations and times of day, such as `1h 30m` and `3:45 PM`, as seconds."""

import re
from collections.abc import Collection
from typing import Literal

SECONDS = {
    "w|wks?|weeks?": 604_800,
    "d|days?": 86_400,
    "h|hrs?|hours?": 3600,
    "(?-i:m)|mins?|minutes?": 60,  # a capital M is often a month, or a million
    "s|secs?|seconds?": 1,
    "ms": 0.001,
}
_AMOUNT, _UNIT = r"\d+(?:[.,]\d\d?|\.\d+)?", f"(?:{'|'.join(SECONDS)})(?![a-z])"
_ISO = rf"P(?=\d|T\d)(?:\d+W)?(?:\d+D)?(?:T(?:{_AMOUNT}[HMS])+)?"  # its M is a month before the T
DURATION = re.compile(
    rf"(?P<sign>-)?(?:(?P<amounts>(?:{_AMOUNT} ?{_UNIT}\.?,? ?(?:and )?)+|{_ISO})"
    r"|(?:(?P<days>\d+) days?,? \+?)?(?P<first>\d+):(?P<second>[0-5]\d)(?::(?P<third>[0-5]\d))?"
    r"(?:[.,](?P<fraction>\d+))?(?: ?(?P<half>[ap])\.?m\.?| ?(?:Z|UTC|h|Uhr))?"
    r"|(?P<hour>1[0-2]|0?[1-9]) ?(?P<hours_half>[ap])\.?m\.?)",
    re.IGNORECASE,
)

# How a column's cells such as 12:30 are read. "n:nn" is for a column that has no other cells, where
# the two readings differ only by a factor.
Pairs = Literal["h:mm", "m:ss", "n:nn"]


def is_pair(duration: re.Match[str]) -> bool:
    """Tell whether a cell has two fields, such as 12:30, with nothing to show their units."""
    return bool(duration["first"]) and not any(duration.group("third", "half", "fraction", "days"))


def reading_of_pairs(durations: Collection[re.Match[str]]) -> Pairs | None:
    """Return how a column's other cells show that those like 12:30 are meant, if they do."""
    if not (others := [each for each in durations if not is_pair(each)]):
        return "n:nn"
    triples = [each for each in others if each["third"]]
    if any(each["half"] or each["hour"] for each in others):
        return "h:mm"
    if any(each["first"] and each["fraction"] and not each["third"] for each in others):
        return "m:ss"
    leading = [int(each["first"]) for each in durations if is_pair(each)]
    if triples and max(leading) < 24 and any(each["first"][0] == "0" for each in triples):
        return "h:mm"  # a clock that leaves out zero seconds
    if triples and max(leading) < 60 and all(each["first"][0] != "0" for each in triples):
        return "m:ss" if max(leading) >= 24 or max(int(t["first"]) for t in triples) < 4 else None
    return None


def seconds_in(duration: re.Match[str], pairs: str) -> float:
    """Return the seconds in a duration or since midnight, or NaN for a time such as 13:00 PM."""
    if amounts := duration["amounts"]:
        parts = re.findall(rf"({_AMOUNT}) ?([a-z]+)", re.sub(r"t(?=\d)", " ", amounts.lower()))
        seconds = sum(float(size.replace(",", ".")) * _seconds_of(unit) for size, unit in parts)
    else:
        first = int(duration["first"] or duration["hour"])
        if half := duration["half"] or duration["hours_half"]:
            first = first % 12 + 12 * (half.lower() == "p") if first <= 12 else -1
        seconds = 60.0 * first + int(duration["second"] or 0) if first >= 0 else float("nan")
        if duration["third"] or half or duration["days"] or (is_pair(duration) and pairs == "h:mm"):
            seconds = 60 * seconds + int(duration["third"] or 0)
        seconds += float(f"0.{duration['fraction'] or 0}")
    days = 86_400 * int(duration["days"] or 0)
    if duration["sign"]:  # in Python's `-1 day, 23:00:00`, the sign is that of the days alone
        return seconds - days if days else -seconds
    return days + seconds


def _seconds_of(unit: str) -> float:
    return next(size for names, size in SECONDS.items() if re.fullmatch(names, unit))

"""Numbers and durations as programs and spreadsheets write them, with either decimal mark."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

from trainmark.spec.errors import UserError

_MISSING = {"", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "<na>", "none", "null"}
_NOT_FINITE = {"nan", "inf", "infinity"}
_NUMBER = re.compile(r"([-+]?)([.,]*[0-9][0-9.,]*)(e[-+]?[0-9]{1,3})?(%?)")
# 1,234 is a thousand and more in one country, and one and a bit in the next.
TWO_READINGS = r"[1-9][0-9]{0,2}[.,][0-9]{3}"
_MARKS = {"point": ".", "comma": ","}
_CLOCK = re.compile(r"(?:(?:(\d+)(?: days?,? |-))?(\d+):(?=[0-5]\d:))?(\d+):([0-5]\d(?:[.,]\d+)?)")
_WITH_UNIT = re.compile(r"(\d[\d.,]*) ?([a-z\u03bc]+) ?")
_UNITS = {
    "us|\u03bcs": Decimal("1e-6"),
    "ms|msecs?|millis(econds?)?": Decimal("1e-3"),
    "s|secs?|seconds?": Decimal(1),
    "m|mins?|minutes?": Decimal(60),
    "h|hrs?|hours?": Decimal(3600),
}


class TwoReadings(UserError):
    """Its reader adds how to state the decimal mark."""


def _tidy(value: object) -> str:
    text = unicodedata.normalize("NFKC", str(value)).strip().lower()
    text = text.replace("\u2212", "-").removeprefix("'")
    return re.sub(r"(?<=\d)(\s(?=%)|[\s'\u2019](?=\d{3}(?!\d)))", "", text)


def looks_numeric(value: object) -> bool:
    text = _tidy(value)
    return bool(_NUMBER.fullmatch(text)) or text.lstrip("+-") in _NOT_FINITE


def has_percent_sign(value: object) -> bool:
    return isinstance(value, str) and value.strip().endswith("%")


def _evident_mark(digits: str) -> str | None:
    """The decimal mark, if these digits leave no doubt about it."""
    if re.fullmatch(TWO_READINGS, digits) or digits.isdecimal():
        return None
    return next((mark for mark in ".," if _unmarked(digits, mark)), None)


def _unmarked(digits: str, mark: str) -> str | None:
    """With a point, and without marks between the thousands. None if it is no number so read."""
    whole, _, fraction = digits.partition(mark)
    if re.fullmatch(r"\d*|[1-9]\d{0,2}([.,]\d{3})+", whole) and re.fullmatch(r"\d*", fraction):
        return f"{re.sub(r'[.,]', '', whole) or 0}.{fraction}"
    return None


def _digits(values: Iterable[object]) -> list[str]:
    matches = (_NUMBER.match(_tidy(value)) for value in values if isinstance(value, str))
    return [m[2] for m in matches if m and re.fullmatch(r" ?[a-z]*", m.string[m.end() :])]


def decimal_mark(
    values: Iterable[object],
    stated: str | None,
    delimiter: str = ",",
    others: Iterable[object] = (),
) -> str | None:
    """That of a whole file, for the values with two readings. None if it cannot be told.

    `others` are the values of its unused columns. They may not be numbers, and only cast doubt.
    """
    if stated:
        return _MARKS[stated]
    digits = _digits(values)
    if evident := set(filter(None, map(_evident_mark, digits))):
        return evident.pop() if len(evident) == 1 else None
    # A spreadsheet that writes semicolons also writes 1.234 for a thousand and more.
    if delimiter == ";" or any("," in each for each in digits):
        return None
    if delimiter == "\t" and any(re.fullmatch(r"[1-9]\d\d", each) for each in digits):
        return None
    return None if delimiter != "," and "," in map(_evident_mark, _digits(others)) else "."


def parse_number(value: object, mark: str | None) -> Decimal | None:
    """None if it is missing. A Decimal, so that 93.57% is exactly 0.9357."""
    if isinstance(value, float):
        return Decimal(repr(value))
    if isinstance(value, bool) or not isinstance(value, str | int | None):
        raise UserError(f"is a {type(value).__name__}, not a number.")
    if isinstance(value, int):
        return Decimal(value)
    text = _tidy(value)
    if text in _MISSING:
        return None
    if text.lstrip("+-") in _NOT_FINITE:
        return Decimal("NaN")
    if match := _NUMBER.fullmatch(text):
        sign, digits, exponent, percent = match.groups("")
        if mark is None and re.fullmatch(TWO_READINGS, digits):
            raise TwoReadings(f"is {value}, which could be a whole number or not.")
        if unmarked := _unmarked(digits, _evident_mark(digits) or mark or "."):
            number = Decimal(f"{sign}{unmarked}{exponent}")
            return number / 100 if percent else number
    raise UserError(f"is {str(value)[:40]!r}, not a number.")


def seconds_in(unit: str) -> Decimal | None:
    return next((size for names, size in _UNITS.items() if re.fullmatch(names, unit)), None)


def parse_duration(value: object, mark: str | None) -> Decimal | None:
    """The seconds of 00:44, 1:02:03, 1 day, 2:03:04, 950 ms or 1m 4s. None for any other form."""
    text = _tidy(value)
    if clock := _CLOCK.fullmatch(text):
        parts = (Decimal(part.replace(",", ".")) for part in clock.groups("0"))
        return sum(map(Decimal.__mul__, parts, (86400, 3600, 60, 1)), Decimal(0))
    if not text or _WITH_UNIT.sub("", text):
        return None
    total = Decimal(0)
    for digits, unit in _WITH_UNIT.findall(text):
        if (size := seconds_in(unit)) is None:
            return None
        total += size * (parse_number(digits, mark) or 0)
    return total

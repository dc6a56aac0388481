"""Numbers as programs and spreadsheets write them, with either decimal mark."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

from trainmark.spec.errors import UserError

_MISSING = {"", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "<na>", "none", "null"}
_NOT_FINITE = {"nan", "inf", "infinity"}
_NUMBER = re.compile(r"([-+]?)([.,]*[0-9][0-9.,]*)(e[-+]?[0-9]{1,3})?(%?)")
# 1,234 is a thousand and more in one country, and one and a bit in the next.
_TWO_READINGS = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_MARKS = {"point": ".", "comma": ","}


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
    marks = re.findall(r"[.,]", digits)
    if not marks or _TWO_READINGS.fullmatch(digits):
        return None
    last = str(marks[-1])
    return last if marks.count(last) == 1 else ".,".replace(last, "")


def decimal_mark(values: Iterable[object], stated: str | None) -> str | None:
    """That of a whole file, for the values with two readings. None if it cannot be told."""
    if stated:
        return _MARKS[stated]
    matches = (_NUMBER.fullmatch(_tidy(value)) for value in values if isinstance(value, str))
    digits = [match[2] for match in matches if match]
    if not any("," in each for each in digits):
        return "."
    evident = set(filter(None, map(_evident_mark, digits)))
    return evident.pop() if len(evident) == 1 else None


def number_at(value: object, place: str, header: object, mark: str | None) -> Decimal | None:
    try:
        return parse_number(value, mark)
    except UserError as error:
        raise UserError(f"{place}: {header} {error}") from error


def parse_number(value: object, mark: str | None) -> Decimal | None:
    """None if it is missing. A Decimal, so that 93.57% is exactly 0.9357."""
    if isinstance(value, float):
        return Decimal(repr(value))
    if isinstance(value, bool) or not isinstance(value, str | int | None):
        raise UserError(f"is a {type(value).__name__}, not a number. Save one number an epoch.")
    if isinstance(value, int):
        return Decimal(value)
    text = _tidy(value)
    if text in _MISSING:
        return None
    if text.lstrip("+-") in _NOT_FINITE:
        return Decimal("NaN")
    if match := _NUMBER.fullmatch(text):
        sign, digits, exponent, percent = match.groups("")
        if (mark := _evident_mark(digits) or mark) is None and not digits.isdecimal():
            raise UserError(
                f"is {value}, which could be a whole number or not. Add --set decimal=comma or "
                "--set decimal=point."
            )
        whole, _, fraction = digits.partition(mark or ".")
        if re.fullmatch(r"\d*|[1-9]\d{0,2}([.,]\d{3})+", whole) and re.fullmatch(r"\d*", fraction):
            number = Decimal(f"{sign}{re.sub(r'[.,]', '', whole) or 0}.{fraction}{exponent}")
            return number / 100 if percent else number
    raise UserError(f"is {str(value)[:40]!r}, not a number. Correct it, or leave it empty.")

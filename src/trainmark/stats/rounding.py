"""Numbers for people, with no more digits than their interval supports."""

import math

from trainmark.stats.intervals import Estimate

CANNOT_TELL = "cannot tell"
_FEWEST_DIGITS, _PLAIN_DIGITS, _MOST_DIGITS = 2, 3, 5


def rounded(value: float, digits: int = _PLAIN_DIGITS) -> str:
    """To so many significant digits, such as 0.0123, 1.50 or 12,300."""
    if value == 0:
        return "0"
    if not 1e-6 <= abs(value) < 1e12:
        return f"{value:.{digits - 1}e}"
    return _to_place(value, _magnitude(float(f"{value:.{digits - 1}e}")) - digits + 1)


def rounded_estimate(estimate: Estimate) -> tuple[str, str | None, str | None]:
    """The value and its bounds. The bounds are rounded outwards, so they never claim more."""
    value, low, high = estimate.value, estimate.low, estimate.high
    if low is None or high is None:
        return rounded(value), None, None
    if low == high or not all(1e-6 <= abs(number) < 1e12 for number in (value, low, high)):
        return rounded(value), rounded(low), rounded(high)
    # The last digit is the uncertainty's first, or its second if the first is 1 or 2.
    place = _magnitude((high - low) / 2 / 3)
    size = _magnitude(value)
    place = max(min(place, size - _FEWEST_DIGITS + 1), size - _MOST_DIGITS + 1)
    low_place = min(place, _magnitude(low))
    high_place = max(place, _magnitude(high) - _PLAIN_DIGITS + 1) if high > 10 * value else place
    return (
        _to_place(value, place),
        _to_place(math.floor(low / 10.0**low_place + 1e-9) * 10.0**low_place, low_place),
        _to_place(math.ceil(high / 10.0**high_place - 1e-9) * 10.0**high_place, high_place),
    )


def with_interval(estimate: Estimate, unit: str = "") -> str:
    """Such as "12.3 ms [11.9, 12.8]", or "12 ms [cannot tell]"."""
    value, low, high = rounded_estimate(estimate)
    if estimate.is_too_wide:
        return f"{value}{unit} [{CANNOT_TELL}]"
    return f"{value}{unit}" if low is None else f"{value}{unit} [{low}, {high}]"


def ratio_in_words(ratio: Estimate, unit: str = "") -> str:
    """Of an interval that is too wide, only a bound that shows a difference means anything."""
    if not ratio.is_too_wide:
        return with_interval(ratio, unit)
    if ratio.tells_nothing:
        return CANNOT_TELL
    near = ratio.low if ratio.value > 1 else ratio.high
    assert near
    # Rounded outwards, by its own size, as the value may be many times larger or smaller.
    place = _magnitude(near) - _FEWEST_DIGITS + 1
    outwards = math.floor if ratio.value > 1 else math.ceil
    bound = _to_place(outwards(round(near / 10.0**place, 9)) * 10.0**place, place)
    return f"at {'least' if ratio.value > 1 else 'most'} {bound}{unit}"


def _magnitude(value: float) -> int:
    return math.floor(math.log10(abs(value)))


def _to_place(value: float, place: int) -> str:
    return f"{round(value, -place):,.{max(-place, 0)}f}"

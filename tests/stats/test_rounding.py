import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainmark.stats.intervals import Estimate
from trainmark.stats.rounding import rounded, rounded_estimate, with_interval


@pytest.mark.parametrize(
    ("estimate", "text"),
    [
        (Estimate(12.3456, 12.3012, 12.3901), "12.35 [12.30, 12.40]"),
        (Estimate(12.3456, 11.5, 13.2), "12.3 [11.5, 13.2]"),
        (Estimate(12345.6, 8100, 18800), "12,000 [8,000, 19,000]"),
        (Estimate(50, 0.5, 5000), "50 [0.5, 5,000]"),
        (Estimate(2, 2, 2), "2.00 [2.00, 2.00]"),
        (Estimate(0.0123456), "0.0123"),
    ],
)
def test_a_wider_interval_leaves_fewer_digits(estimate, text):
    assert with_interval(estimate) == text


@pytest.mark.parametrize(
    ("value", "text"), [(0, "0"), (9.996, "10.0"), (-1234.5, "-1,230"), (1e300, "1.00e+300")]
)
def test_plain_numbers_have_three_digits(value, text):
    assert rounded(value) == text


@settings(derandomize=True, deadline=None, database=None)
@given(st.floats(1e-3, 1e6), st.floats(1.0001, 100))
def test_rounded_bounds_are_never_tighter_and_never_zero(value, factor):
    texts = rounded_estimate(Estimate(value, value / factor, value * factor))
    shown, low, high = (float(text.replace(",", "")) for text in texts)
    assert 0 < low <= value / factor * (1 + 1e-8)
    assert high >= value * factor * (1 - 1e-8)
    assert shown == pytest.approx(value, rel=0.05)

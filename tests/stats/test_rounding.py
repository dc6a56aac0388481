import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainmark.stats.intervals import Estimate
from trainmark.stats.rounding import ratio_in_words, rounded, rounded_estimate, with_interval


@pytest.mark.parametrize(
    ("estimate", "text"),
    [
        (Estimate(12.3456, 12.3012, 12.3901), "12.35 [12.30, 12.40]"),
        (Estimate(12.3456, 11.5, 13.2), "12.3 [11.5, 13.2]"),
        (Estimate(12345.6, 8100, 18800), "12,000 [8,000, 19,000]"),
        (Estimate(50, 25, 100), "50 [25, 100]"),
        (Estimate(50, 0.5, 5000), "50 [cannot tell]"),
        (Estimate(2, 2, 2), "2.00 [2.00, 2.00]"),
        (Estimate(0.0123456), "0.0123"),
    ],
)
def test_a_wider_interval_leaves_fewer_digits(estimate, text):
    assert with_interval(estimate) == text


@pytest.mark.parametrize(
    ("ratio", "text"),
    [
        (Estimate(1.9, 0.000004, 824_000), "cannot tell"),
        (Estimate(30, 2.19, 411), "at least 2.1"),
        (Estimate(0.01, 0.0002, 0.512), "at most 0.52"),
        (Estimate(1.1, 0.8, 1.5), "1.1 [0.8, 1.5]"),
    ],
)
def test_a_ratio_that_is_too_wide_keeps_only_a_bound_that_shows_a_difference(ratio, text):
    assert ratio_in_words(ratio) == text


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

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainmark.text import decode_text


@settings(derandomize=True, deadline=None, database=None)
@given(
    text=st.text(st.characters(categories=["L", "N", "P", "S", "Zs"])),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_unicode_is_never_taken_for_another_encoding(text, encoding):
    assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("run: quick\nΩmega", "utf-8"),
        ("run: quick\nжизнь/люди", "utf-8"),
        ("# coding: latin-1\nGröße", "utf-8"),
        ("run: quick\n€ “x” ±", "cp1252"),
        ("größe: 5 µs\n", "utf-16-le"),
        ("größe: 5 µs\n", "utf-16-be"),
        ("1,0.\0\0\0\x005\n", "utf-8"),
    ],
)
def test_a_short_file_keeps_its_text(text, encoding):
    assert decode_text(text.encode(encoding)) == text

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainmark.parsing.text import decode_text
from trainmark.spec.errors import UserError


@settings(derandomize=True, deadline=None, database=None)
@given(
    text=st.text(st.characters(categories=["L", "N", "P", "S", "Zs"])),
    encoding=st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]),
    stated=st.sampled_from([None, "cp1251"]),
)
def test_a_byte_order_mark_says_the_encoding(text, encoding, stated):
    assert decode_text(f"\ufeff{text}".encode(encoding), stated) == text
    assert decode_text(text.encode()) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("one\r\nжизнь и люди", "cp1251"),
        ("one\r训练文本", "gbk"),
        ("one\n日本語", "shift_jis"),
        ("one\n€ “x” ±", "cp1252"),
    ],
)
def test_another_encoding_is_refused_at_its_line_until_it_is_stated(text, encoding):
    with pytest.raises(UserError, match=r"line 2 is not valid UTF-8 .*`encoding:`"):
        decode_text(text.encode(encoding), option="encoding:")
    assert decode_text(text.encode(encoding), encoding) == text


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        ("naïve\ncafé\n".encode() + b"\xe9", None, r"line 3 is not valid UTF-8 \(byte 0xE9\)"),
        ("size: 5".encode("utf-16-le"), None, "line 1 has a zero byte.*utf-16-le"),
        (b"1\n0.\0\0\x005\n", None, "line 2 has a zero byte"),
        ("a\nb".encode("utf-16")[:-1], None, "line 2 is not valid UTF-16"),
        (b"a", "russian", "encoding: russian is not an encoding"),
        (b"a", "base64", "encoding: base64 is not an encoding"),
    ],
)
def test_what_cannot_be_decoded_is_named(content, encoding, message):
    with pytest.raises(UserError, match=message):
        decode_text(content, encoding, "encoding:")

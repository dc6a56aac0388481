"""The text of a file, however an editor, a shell or a spreadsheet saved it."""

import codecs
import re


def decode_text(content: bytes) -> str:
    """Keys, headers and numbers are ASCII, so a legacy code page need not be guessed exactly."""
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif content[:2].count(0) == 1:
        encoding = "utf-16-le" if content[0] else "utf-16-be"
    else:
        encoding = "utf-8"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        text = content.decode("cp1252" if encoding == "utf-8" else encoding, errors="replace")
    return re.sub("[\ufeff\u200b]", "", text).rstrip("\x00\x1a")

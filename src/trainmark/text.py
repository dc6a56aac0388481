"""The text of a file, however an editor, a shell or a spreadsheet saved it."""

import re

from charset_normalizer import from_bytes

# Short files say too little to choose among more code pages. Any bytes are valid as the last.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
# Lone zero bytes are what UTF-16 without a byte-order mark adds to Latin letters.
_INVISIBLE = re.compile(r"[\ufeff\u200b]|(?<!\x00)\x00(?!\x00)")


def decode_text(content: bytes) -> str:
    # Only validity may count: judged as prose, keys and numbers in UTF-8 lose to other encodings.
    found = from_bytes(
        content,
        steps=1,
        chunk_size=1,
        threshold=float("inf"),
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,
    )
    return _INVISIBLE.sub("", str(found.best())).rstrip("\x00\x1a")

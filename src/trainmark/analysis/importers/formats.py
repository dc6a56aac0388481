"""Telling from a file's content which reader it needs."""

import re
from pathlib import Path

from trainmark.analysis.importers.delimited import read_delimited
from trainmark.analysis.importers.settings import Columns
from trainmark.analysis.importers.structured import read_json, read_pickle
from trainmark.analysis.importers.table import Table
from trainmark.errors import UserError
from trainmark.files import read_at_most
from trainmark.text import decode_text

MAX_FILE_BYTES = 20 * 10**6
_OTHER_FORMATS = {
    b"PK\3\4": "a spreadsheet or a zip archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV",
    b"\x1f\x8b": "compressed. Unpack it with gunzip",
    b"\x93NUMPY": "a NumPy file. Save the history with json.dump",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file with git lfs pull",
}


def read_content(path: Path) -> bytes:
    try:
        content = read_at_most(path, MAX_FILE_BYTES)
    except OSError as error:
        raise UserError(f"it cannot be read ({error.strerror}). Name a history file.") from error
    if content is None:
        raise UserError(
            f"it is over {MAX_FILE_BYTES // 10**6} MB, the limit for a history. Save only the "
            "values of each epoch."
        )
    return content


def read_table(content: bytes, suffix: str, chosen: Columns) -> Table:
    for start, what in _OTHER_FORMATS.items():
        if content.startswith(start):
            raise UserError(f"it is {what}.")
    if not content.strip():
        raise UserError("it is empty. Copy it again.")
    if content.startswith(b"\x80") or suffix.lower() in (".pkl", ".pickle"):
        return read_pickle(content, chosen)
    text = decode_text(content)
    if suffix.lower() == ".json" or re.match(r"\s*(\{|\[\s*\{)", text):
        return read_json(text, chosen)
    return read_delimited(text, chosen)

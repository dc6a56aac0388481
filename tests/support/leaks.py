"""Searching a folder as a stranger might. The search shares no code with trainmark's filter."""

import base64
import os
import re
import zlib
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pytest

from trainmark.spec.secrets import each_secret


@pytest.fixture
def own_environment():
    """Without the secrets of whoever runs the tests, and put back afterwards."""
    harmless = {name: v for name, v in os.environ.items() if not any(each_secret(v, name))}
    kept = {name: v for name, v in harmless.items() if not name.startswith("WITHHELD_")}
    with patch.dict(os.environ, kept, clear=True):
        yield


def _readings(content: bytes):
    """With what is deflated in a PDF, a PNG or a gzip file, and what a page holds in base64."""
    yield content
    for start in re.finditer(rb"\x78[\x01\x9c\xda]|\x1f\x8b\x08", content):
        with suppress(zlib.error):
            yield zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(content[start.start() :])
    for text in re.findall(rb"[A-Za-z0-9+/]{12,}", content):
        yield base64.b64decode(text[: len(text) // 4 * 4])


def leaks(folder, *words: str) -> list[str]:
    """Each word is letters and digits, which no escaping changes."""
    found = []
    for path in Path(folder).rglob("*"):
        parts = [str(path.relative_to(folder)).encode()]
        with suppress(FileNotFoundError):  # a run may be under way
            if path.is_symlink():
                parts.append(bytes(path.readlink()))
            elif path.is_file():
                parts += _readings(path.read_bytes())
        found += [f"{w} in {path}" for w in words if any(w.encode() in part for part in parts)]
    return found

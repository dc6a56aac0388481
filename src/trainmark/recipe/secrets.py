"""Which of a user's files may be copied into a folder that is meant to be published."""

import bz2
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainmark.recipe.contents import Contents
from trainmark.spec.credentials import spans_in
from trainmark.spec.home import home_paths, without_home
from trainmark.spec.secrets import WITHHELD, Secrets, each_secret, keep_own_secrets

_HOME = "<the home folder>"
_FILE = re.compile(
    r"\.env(\..*)?|.*\.(env|pem|key|p12)|\.(netrc|pypirc|git-credentials)|id_(rsa|ecdsa|ed25519)"
    r"|(.*[._-])?(secrets?|credentials?|token)(\.(?!py$)\w+)?",
    re.IGNORECASE,
)
# Where a secret may stand beside its name with no quotes.
_SETTINGS = {".sh", ".yaml", ".yml", ".ini", ".cfg", ".conf"}
_OPENERS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_MOST_UNPACKED = 2**27
_MOST_READ_AS_TEXT = 2**21  # a larger file is data, and is searched only for known values


def why_withheld(path: Path, content: bytes, secrets: Secrets) -> str:
    """Empty if it may be copied."""
    if _FILE.fullmatch(path.name):
        return "may hold a secret"
    for part in (content, *_unpacked(content)):
        if any(os.fsencode(v) in part for v in secrets.distinctive) or _shows_one(path, part):
            return "may hold a secret"
        is_editable = part is content and b"\0" not in content
        if not is_editable and without_home_folder(part) != part:
            return "holds the path of the author's home folder"
    return ""


def _shows_one(path: Path, content: bytes) -> bool:
    if len(content) > _MOST_READ_AS_TEXT or b"\0" in content:
        return False
    text = os.fsdecode(content)
    spans = spans_in(text, "text" if path.suffix in _SETTINGS else "code")
    return any(WITHHELD not in text[start:end] for start, end in spans)


def _unpacked(content: bytes) -> Iterator[bytes]:
    with suppress(OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError):
        for magic, opener in _OPENERS.items():
            if content.startswith(magic):
                with opener(io.BytesIO(content)) as stream:
                    yield stream.read(_MOST_UNPACKED)
        if content.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                for member in archive.infolist():
                    with archive.open(member) as packed:
                        yield packed.read(_MOST_UNPACKED)


def without_home_folder(content: bytes) -> bytes:
    if not any(os.fsencode(path) in content for path in home_paths()):
        return content
    return os.fsencode(without_home(os.fsdecode(content), _HOME))


def with_home_folder(content: bytes) -> bytes:
    """A recipe's file as it runs for this user."""
    return content.replace(_HOME.encode(), os.fsencode(home_paths()[0]))


def secret_variables_in(code: bytes) -> list[str]:
    """The names of those that it mentions and this environment has."""
    named = (
        name for name in os.environ if re.search(rb"\b%b\b" % re.escape(os.fsencode(name)), code)
    )
    return sorted(name for name in named if any(each_secret(os.environ[name], name)))


def lacking_secrets(contents: Contents) -> dict[str, list[str]]:
    """A sentence for each that this environment lacks, and the networks that need it."""
    if contents.secrets:
        keep_own_secrets()
    return {
        f"The folder lacks the secret for {secret.use}. Set the variable {alias} to it, or to "
        "one of your own.": secret.networks
        for alias, secret in contents.secrets.items()
        if alias not in os.environ
    }

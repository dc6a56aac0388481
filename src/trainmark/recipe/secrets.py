"""Keeping passwords and tokens out of a folder that is meant to be published."""

import os
import re
from pathlib import Path

WITHHELD = "WITHHELD"
_VARIABLE = re.compile(r"(^|_)(TOKEN|SECRET|PASS(WORD|WD)?|(API)?KEY|CREDENTIALS?|JWT)(_|$)", re.I)
_FILE = re.compile(
    r"\.env(\..*)?|.*\.(env|pem|key|p12)|\.(netrc|pypirc|git-credentials)|id_(rsa|ecdsa|ed25519)"
    r"|(.*[._-])?(secrets?|credentials?|token)(\.(?!py$)\w+)?",
    re.IGNORECASE,
)
_LOGIN_IN_ADDRESS = re.compile(r"(?<=://)(?!git@)[^/@\s]+(?=@)")
_SHORTEST_SECRET = 8  # or a value such as "true" would be found everywhere


def _secret_values() -> list[str]:
    """Longest first, as one may hold another."""
    values = (value for name, value in os.environ.items() if _VARIABLE.search(name))
    return sorted((v for v in values if len(v) >= _SHORTEST_SECRET), key=len, reverse=True)


def is_secret(path: Path, content: bytes) -> bool:
    """By its name, or because it holds the value of a variable such as HF_TOKEN."""
    holds_one = any(os.fsencode(value) in content for value in _secret_values())
    return holds_one or bool(_FILE.fullmatch(path.name))


def without_secrets(text: str) -> str:
    for value in _secret_values():
        text = text.replace(value, WITHHELD)
    return _LOGIN_IN_ADDRESS.sub(WITHHELD, text)

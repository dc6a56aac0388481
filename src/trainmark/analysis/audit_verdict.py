"""What an audit finds, of a network or of a script."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Audit:
    verdict: Literal["agrees", "disagrees", "unknown"]
    detail: str

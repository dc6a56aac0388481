"""A finished figure. The report takes it without importing matplotlib and seaborn."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    width_in: float
    files: dict[str, bytes]  # by suffix

"""The one error that is shown without a traceback, and the wording that such errors share."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """Something the user can fix. The message names the cause and the fix."""


def suggestion(word: object, known: Iterable[object]) -> str:
    """The sentence that follows "unknown ...": the nearest known word, or else all of them."""
    choices = [str(choice) for choice in known]
    nearest = get_close_matches(str(word).lower(), choices, n=1, cutoff=0.6)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Use one of: {', '.join(choices)}."


def cannot_fetch(name: str, error: Exception) -> str:
    cause = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
    return (
        f"'{name}' is no folder here, and could not be fetched ({cause}). Check the name, and "
        "that this host reaches the hub; a gated model needs HF_TOKEN."
    )


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"

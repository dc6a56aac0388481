"""A file's text, and its JSON. The encoding is never guessed: a wrong guess garbles it unseen."""

import codecs
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from trainmark.spec.errors import UserError

# UTF-32's mark begins with UTF-16's, so it comes first.
_MARKED = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CODE_PAGES = "cp1252 for Western European text, cp1251 for Cyrillic or gbk for Chinese"
_INVISIBLE = re.compile("[\ufeff\u200b]")
_SPACE = re.compile(r"\s*")


def decode_text(content: bytes, encoding: str | None = None, option: str | None = None) -> str:
    """A byte-order mark decides, then `encoding`, then UTF-8. `option` is how users state one."""
    marked = (name for mark, name in _MARKED.items() if content.startswith(mark))
    encoding = next(marked, encoding or "utf-8")
    try:
        text = content.decode(encoding).rstrip("\x00\x1a")
    except UnicodeDecodeError as error:
        before = content[: error.start].decode(encoding, "replace")
        problem = f"is not valid {encoding.upper()} (byte 0x{content[error.start]:02X})"
        raise _refusal(before, problem, option, _CODE_PAGES) from error
    except (LookupError, ValueError) as error:
        raise UserError(
            f"{option} {encoding} is not an encoding of text. Use a name such as utf-8, cp1252, "
            "cp1251, gbk or shift_jis."
        ) from error
    # UTF-16 without its mark is often valid UTF-8, with a zero beside each Latin letter.
    if (zero := text.find("\x00")) >= 0:
        problem = "has a zero byte, as UTF-16 and damaged files do"
        raise _refusal(text[:zero], problem, option, "utf-16-le")
    return _INVISIBLE.sub("", text)


def _refusal(before: str, problem: str, option: str | None, names: str) -> UserError:
    line = 1 + before.count("\n") + before.count("\r") - before.count("\r\n")
    other = f", or name its encoding with `{option}`, such as {names}" if option else ""
    return UserError(f"line {line} {problem}. Correct it and save the file as UTF-8{other}.")


def json_values(text: str, first_line: int = 1) -> Iterator[tuple[int, Any]]:
    """Each value, with the line on which it begins."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_duplicates)
    text = text if "\n" in text else text.replace("\r", "\n")
    line, before, end = first_line, 0, 0
    while (space := _SPACE.match(text, end)) and (start := space.end()) < len(text):
        line, before = line + text.count("\n", before, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            wrong = first_line + error.lineno - 1
            place = f"line {wrong}, column {error.colno}"
            begun = f", in the value that begins on line {line}" if wrong > line else ""
            raise UserError(
                f"{place} is not valid JSON ({error.msg.removesuffix(' at')}){begun}. Correct it."
            ) from error
        except (RecursionError, ValueError) as error:
            raise UserError(
                f"line {line} is nested too deeply, or has an endless number."
            ) from error
        except UserError as error:
            raise UserError(f"the value that begins on line {line} {error}") from error
        yield line, value


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise UserError(f"has the key '{key}' twice. Keep one of them.")
    return found

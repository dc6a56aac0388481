"""Tables in text, such as the logs of Keras, Lightning or timm, however they were saved."""

import io
import itertools
import re
from collections import Counter

import pandas as pd

from trainmark.parsing.numbers import looks_numeric
from trainmark.parsing.table import names_a_summary, read_table
from trainmark.spec.errors import UserError
from trainmark.tools.imports.headers import is_needed, quantity_of
from trainmark.tools.imports.settings import Columns

_HEADER_WITHIN = 200  # lines
_APPENDED = (
    "as when a run with other columns is appended to a log. Put the appended run in a file of its "
    "own, under its own header."
)
Line = tuple[int, list[str]]  # its number and its values
START = r"epoch,train_loss,(eval_loss,eval_top1,eval_top5(,lr)?|lr)[\r\n]"
_WHOLE = "epoch,train_loss,eval_loss,eval_top1,eval_top5,lr"


def read_delimited(text: str, chosen: Columns) -> pd.DataFrame:
    def known(names: list[str]) -> int:
        # Without its punctuation, a whole line such as `epoch,loss` can pass for one name.
        whole = len(names) == 1 and re.search(r"[,;\t]", names[0])
        found = set() if whole else {quantity_of(name, chosen) for name in names} - {None}
        return 0 if found and any(map(looks_numeric, names)) else len(found)

    read = read_table(text, known)
    headers, mark, width = read.headers, read.delimiter, len(read.headers)
    if not known(headers):
        raise UserError(
            "it has no header row with known columns, such as epoch, loss, accuracy, hours or "
            "top1Accuracy. Add one, or name its columns with --set column.QUANTITY=NAME."
        )
    quantities = [quantity_of(header, chosen) for header in headers]
    body = [(row.line, row.values) for row in read.rows if not row.at(0).startswith("#")]
    epoch = quantities.index("epoch") if "epoch" in quantities else None
    remarks = []
    # Totals and remarks under the table.
    while body and _is_remark(body[-1][1], epoch, quantities[0]):
        remarks.append(f"line {body.pop()[0]}")
    for index, (number, fields) in enumerate(body):
        if epoch is not None and _is_header(fields, chosen):
            raise UserError(f"line {number} is a header with other columns, {_APPENDED}")
        # An unclosed quote swallows the rows after it, where a remark may have a line break.
        if any(mark in field and re.search(r"\n\d", field) for field in fields):
            raise UserError(f"line {number} opens a quote that runs on over other rows. Close it.")
        if any(fields[width:]):
            raise _too_long(number, fields, width, mark, first=index == 0)
        # Only between delimiters does an empty value keep its place.
        cut = number == read.unended_line
        if len(fields) < width and (cut or mark == " " or len(fields) == 1):
            raise UserError(
                f"line {number} has {len(fields)} of {width} values, so it may be cut short. "
                "Complete it or remove it."
            )
    kept = {n: name for n, name in enumerate(headers) if n == 0 or is_needed(name, chosen)}
    rows = [[fields[n] if n < len(fields) else "" for n in kept] for _, fields in body]
    table = pd.DataFrame(rows, [f"line {number}" for number, _ in body], [*kept.values()], object)
    table.attrs = {
        "layout": "dawnbench" if "hours" in quantities else "csv",
        "notes": [
            *(name for n, name in enumerate(headers) if name and n not in kept),
            *remarks[::-1],
        ],
        "short_rows": _shifted(body, width),
        "delimiter": mark,
        "unused": [row.at(n) for row in read.rows[:100] for n in range(width) if n not in kept],
    }
    return table


def _too_long(number: int, fields: list[str], width: int, mark: str, *, first: bool) -> UserError:
    found = f"line {number} has {len(fields)} values, and the header has {width}"
    if mark == "," and not any("." in field and looks_numeric(field) for field in fields):
        return UserError(
            f"{found}. If its decimal marks are commas, save it with semicolons between the "
            "values. If another run was appended there, put it in a file of its own."
        )
    return UserError(f"{found}. Name every column." if first else f"{found}, {_APPENDED}")


def _shifted(body: list[Line], width: int) -> str | None:
    """What to say if rows become shorter from some line on, so that their values may have moved.

    Rows that are short from the start, or now and then, only lack values that were not measured.
    """
    numeric = (n for _, row in body for n, field in enumerate(row) if field[-1:].isdigit())
    needed = max(numeric, default=0) + 1
    by_length = itertools.groupby(body, lambda line: min(len(line[1]), needed))
    stretches = [(length, list(lines)) for length, lines in by_length]
    times = Counter(length for length, _ in stretches)
    for length, lines in stretches[1:]:
        lone = len(lines) == 1 and lines[0] is not body[-1]
        if length < needed and times[length] == 1 and not lone:
            return (
                f"line {lines[0][0]} has {length} values, and the header has {width}, {_APPENDED} "
                "If only its last values are missing, add --set short_rows=pad."
            )
    return None


def _is_header(fields: list[str], chosen: Columns) -> bool:
    if any(field[:1].isdigit() for field in fields):
        return False
    return any(quantity_of(field, chosen) == "epoch" for field in fields)


def _is_remark(fields: list[str], epoch: int | None, first: str | None) -> bool:
    if epoch is not None:
        return not "".join(fields[epoch : epoch + 1])[:1].isdigit()
    if names_a_summary(fields[0]):
        return True
    return fields[0][:1].isalpha() and not looks_numeric(fields[0]) and first is not None


def read_timm(text: str, chosen: Columns) -> pd.DataFrame:
    lines = list(io.StringIO(text, newline=None))
    if "eval_top1" not in text and not any(map(_evaluates, lines)):
        return read_delimited(text, chosen)
    if lines[0].endswith(",lr\n"):
        lines = [_widened(line) for line in lines]
    table = read_delimited("".join(lines), chosen)
    table.attrs.update(layout="timm", assumed={"resumed": True}, counts_from=0)
    return table


def _evaluates(line: str) -> bool:
    """The header is that of the first epoch, so only a row may show that this is timm's."""
    try:
        _, _, _, top1, top5, _ = map(float, line.split(","))
    except ValueError:
        return False
    return 0 <= top1 <= top5 <= 100 and top5 > 1


def _widened(line: str) -> str:
    if line == "epoch,train_loss,lr\n":
        return f"{_WHOLE}\n"
    if line.count(",") == 2 and line.endswith("\n"):
        return ",,,,".join(line.rsplit(",", 1))
    return line

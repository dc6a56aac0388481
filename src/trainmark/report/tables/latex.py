"""A booktabs table, and numbers.tex, through which a paper quotes any cell's value."""

import re
import textwrap
import unicodedata
from collections.abc import Iterator
from functools import cache

from trainmark.analysis.labels import one_line
from trainmark.analysis.summary import Row, Summary
from trainmark.report.tables.csv_files import summary_columns
from trainmark.report.tables.display import Field, Table
from trainmark.spec.cell import AXES
from trainmark.stats.intervals import Estimate
from trainmark.stats.rounding import rounded, rounded_estimate

_SPECIALS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # After a line break these would be read as its options.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\ensuremath{\sim}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "\N{MULTIPLICATION SIGN}": r"\ensuremath{\times}",
    "\N{MICRO SIGN}": r"\ensuremath{\mu}",
    "\N{GREEK SMALL LETTER MU}": r"\ensuremath{\mu}",
}
# Letters and accents that pdfLaTeX sets with no package.
_PLAIN = re.compile(
    "[ -~ßæÆøØœŒłŁ°\u2013\u2014\u2018\u2019\u201c\u201d]|[A-Za-z][\u0300-\u0303\u0308]"
    "|[aAuU]\u030a|[cCsS]\u0327|[cCeEnNrRsSzZ]\u030c"
)
_NOTE_WIDTH = 70

_QUOTING = r"""% \input this file, then write \trainmark{STUDY}{CELL}{COLUMN}, with a column of summary.csv.
% Asking for what was not measured is an error, so a paper cannot quote a stale number.
\providecommand{\trainmarkdefine}[2]{\expandafter\gdef\csname trainmark/\detokenize{#1}\endcsname{#2}}
\providecommand{\trainmark}[3]{%
  \ifcsname trainmark/\detokenize{#1/#2/#3}\endcsname
    \csname trainmark/\detokenize{#1/#2/#3}\endcsname
  \else
    \PackageError{trainmark}{No value for \detokenize{#1/#2/#3}}{numbers.tex lists all that exist.}%
  \fi}
"""  # noqa: E501
_QUOTED_TEXTS = (
    "hardware",
    "status",
    "speedup_verdict",
    "reached_target",
    "ran_rnn_kernel",
    "label",
)


def escaped(text: str) -> str:
    safe = "".join(map(_character, unicodedata.normalize("NFC", one_line(text))))
    return re.sub(r"-(?=-)", "-{}", safe)


@cache
def _character(character: str) -> str:
    if character in _SPECIALS:
        return _SPECIALS[character]
    if _PLAIN.fullmatch(unicodedata.normalize("NFD", character)):
        return character
    # XeLaTeX and LuaLaTeX take any character; pdfLaTeX would stop at this one.
    return rf"\ifdefined\Umathchar {character}\else\texttt{{U+{ord(character):04X}}}\fi{{}}"


def latex(table: Table) -> str:
    """A bare tabular, for the paper's own table environment and caption."""
    alignment = "".join("r" if column.numeric else "l" for column in table.columns)
    notes = (line for note in table.notes for line in textwrap.wrap(note, _NOTE_WIDTH))
    span = rf"\multicolumn{{{len(table.columns)}}}{{@{{}}l@{{}}}}"
    lines = [
        rf"% {one_line(table.title)}: needs \usepackage{{booktabs}}",
        r"{\setlength{\tabcolsep}{4pt}%",
        rf"\begin{{tabular}}{{@{{}}{alignment}@{{}}}}",
        r"\toprule",
        " & ".join(escaped(column.heading) for column in table.columns) + r" \\",
        r"\midrule",
        *(" & ".join(map(_field, line)) + r" \\" for line in table.lines),
        r"\bottomrule",
        *(rf"{span}{{\footnotesize {escaped(note)}}} \\" for note in notes),
        r"\end{tabular}}",
    ]
    return "\n".join(lines) + "\n"


def _field(field: Field) -> str:
    marks = rf"\textsuperscript{{{escaped(field.marks)}}}" if field.marks else ""
    return escaped(field.text) + marks


def numbers(summary: Summary) -> str:
    study = _key(summary.manifest.name)
    definitions = (
        rf"\trainmarkdefine{{{study}/{cell}/{column}}}{{{text}}}" + "\n"
        for row in summary.rows
        for cell in [_key(row.of.name)]
        for column, text in _quotable(row, summary)
    )
    return f"% The numbers of {study}.\n{_QUOTING}{''.join(definitions)}"


def _quotable(row: Row, summary: Summary) -> Iterator[tuple[str, str]]:
    columns = summary_columns(row, summary)
    bounded: dict[str, str | None] = {}
    for name, value in columns.items():
        low, high = columns.get(f"{name}_low"), columns.get(f"{name}_high")
        if isinstance(value, float) and isinstance(low, float) and isinstance(high, float):
            names = name, f"{name}_low", f"{name}_high"
            bounded |= zip(names, rounded_estimate(Estimate(value, low, high)), strict=True)
        if isinstance(value, float):
            yield name, _signed(bounded.get(name) or rounded(value))
        elif isinstance(value, int) and name not in AXES:
            yield name, f"{value:,}"
        elif isinstance(value, str) and value and name in _QUOTED_TEXTS:
            yield name, escaped(value)


def _signed(number: str) -> str:
    """Braces keep a thousands comma tight in a formula."""
    text = number.replace(",", "{,}")
    return rf"\ensuremath{{{text}}}" if text.startswith("-") else text


def _key(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9._]+", "-", name).strip("-")

"""A site's table of timings as a fleet: one row is one run on one unit."""

import math
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from trainmark.analysis.findings import some_of
from trainmark.analysis.grouping import grouped
from trainmark.analysis.run import positive
from trainmark.parsing.numbers import (
    TWO_READINGS,
    TwoReadings,
    decimal_mark,
    looks_numeric,
    parse_duration,
    parse_number,
)
from trainmark.parsing.table import Table, names_a_summary, plain, refuse_other_formats, table_with
from trainmark.parsing.text import decode_text
from trainmark.spec.errors import UserError
from trainmark.spec.files import read_at_most
from trainmark.tools.fleet.timings import Fleet, Group, Measured, Missing, Part

_MOST_MB = 200
_SENSOR_HEADERS = {
    "gpu_clock_mhz": r"(gpu|sm)?(clock|freq|frequency)(mhz)?|clocks(current)?sm(mhz)?",
    "gpu_power_limit_w": r"(gpu|enforced)?power(limit|cap)(w|watts)?",
    "gpu_temperature_c": r"(gpu)?(temp|temperature)(gpu)?c?",
    "gpu_link_width": r"(gpu|pcie)?linkwidth(current)?|pciewidth",
}
_DRIVER_HEADER = r"(nvidia|gpu)?driver(version)?"
_CARD_HEADER = r"(gpu|device|card|accelerator)(model|product)?(model|product|name|type)|productname"
# These may name the card or the work, so they tell rows apart and prove nothing of the cards.
_KIND_HEADER = (
    r"(model|product)(name)?|hardware|workload|benchmark|network|arch|architecture|batchsize"
    r"|precision|dtype"
)
_CARD = re.compile(
    r"(?<![a-z0-9])(?:(?:nvidia|tesla|quadro|geforce|amd|instinct)[ _-])*"
    r"(?:g?[abhpv][1-38]00[sd]?|[ahl]20|[al]40s?|a[123]0g?|[lt]4|[kp][48]0|mi\d{2,3}[ax]?"
    r"|(?:[rg]tx|titan)[ _-]?(?:pro[ _-]?)?a?\w+|a[2456][05]00)"
    r"(?:[ _-](?:sxm\d?|pcie|nvl|ti|super|ada|hbm\de?|\d+ ?gb?|\dg\.\d+gb))*(?![a-z0-9])",
    re.IGNORECASE,
)
_STATISTIC = r"all|min(imum)?|max(imum)?|std(ev|dev)?|count"


@dataclass(frozen=True)
class Columns:
    node: tuple[str, ...]
    unit: str
    value: str
    is_rate: bool = False
    model: tuple[str, ...] = ()
    decimal: str | None = None  # "point" or "comma"
    encoding: str | None = None
    same_model: bool = False  # the user's word that all cards are alike

    @property
    def named(self) -> list[str]:
        return [*self.node, self.unit, self.value, *self.model]


def read_fleet(path: Path, columns: Columns) -> Fleet:
    try:
        return _fleet(path.name, _table(path, columns), columns)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


def _table(path: Path, columns: Columns) -> Table:
    try:
        content = read_at_most(path, _MOST_MB * 10**6)
    except OSError as error:
        raise UserError(f"it cannot be read: {error.strerror}.") from error
    if content is None:
        raise UserError(f"it is over {_MOST_MB} MB. Keep one row for each run, not for each step.")
    refuse_other_formats(content)
    return table_with(decode_text(content, columns.encoding, "--encoding"), columns.named)


def _fleet(name: str, table: Table, columns: Columns) -> Fleet:
    summaries = _summaries(table, columns)
    table = table.without(summaries)
    table.check_rows()
    values, measure = _values(table, columns)
    if _ends_with_sum(values):
        summaries.add(table.rows[-1].line)
        table, values = table.without(summaries), values[:-1]
    parts = _parts(table, columns, values)
    spare = [h for h in table.headers if plain(h) not in map(plain, columns.named)]
    spare = [header for header in spare if header and table.headers.count(header) == 1]
    if columns.model:
        kinds = {header: table.column(header) for header in columns.model}
        cards = list(kinds.values())
    else:
        kinds, cards = _kinds(table, spare, parts)
    labels = _labels(list(kinds.values()), len(parts))
    unsure = {label for n, label in enumerate(labels) if not any(own[n] for own in cards)}
    sensors = {
        sensor: header
        for sensor, pattern in _SENSOR_HEADERS.items()
        if (header := _header_like(pattern, spare))
    }
    readings = {sensor: _readings(table.column(header)) for sensor, header in sensors.items()}
    driver = _header_like(_DRIVER_HEADER, spare)
    drivers = table.column(driver) if driver else [""] * len(parts)

    def measured(part: Part, rows: list[int]) -> Measured:
        numbers = [value for n in rows if (value := values[n])]
        seen = {s: [v for n in rows if (v := own[n]) is not None] for s, own in readings.items()}
        return Measured(
            part,
            [1 / number for number in numbers] if columns.is_rate else numbers,
            {sensor: median(own) for sensor, own in seen.items() if own},
            driver=Counter(drivers[n] for n in rows).most_common(1)[0][0] or None,
        )

    by_unit = grouped(((labels[n], part), n) for n, part in enumerate(parts) if part)
    units = [(label, measured(part, rows)) for (label, part), rows in by_unit.items()]
    by_model = grouped((label, unit) for label, unit in units if unit.times)
    empty = [str(row.line) for row, value in zip(table.rows, values, strict=True) if value is None]
    totals = [str(line) for line in sorted(summaries)]
    read = [*sensors.values(), *filter(None, [driver])]
    notes = {
        f"Lines with no value of {columns.value} are left out: {some_of(empty, 8)}.": empty,
        f"Lines with totals or means are left out: {some_of(totals, 8)}.": totals,
        f"Each unit is compared with those of the same {' and '.join(kinds)}.": kinds,
        f"Likely causes come from these columns: {', '.join(read)}.": read,
    }
    return Fleet(
        name,
        [
            Group(label, alike, may_be_mixed=label in unsure and not columns.same_model)
            for label, alike in by_model.items()
        ],
        measure,
        columns.is_rate,
        missing=[
            Missing(unit.part, f"It has no value of {columns.value}.", label)
            for label, unit in units
            if not unit.times
        ],
        notes=[note for note, applies in notes.items() if applies],
    )


def _summaries(table: Table, columns: Columns) -> set[int]:
    """The lines of totals and means, of the whole fleet or of one node."""

    def is_label(name: str) -> bool:
        last = name.rpartition(" ")[2]  # Excel's subtotals are called `node01 Total`
        words = (name, last, name.partition(" ")[0])
        return any(names_a_summary(w) or re.fullmatch(_STATISTIC, plain(w)) for w in words)

    places = list(zip(*map(table.column, [*columns.node, columns.unit]), strict=True))
    labels = set(filter(is_label, {name for place in places for name in place}))
    units = Counter(node for node, _ in {(place[:-1], place[-1]) for place in places})
    runs = Counter(places)
    found = set()
    for row, place in zip(table.rows, places, strict=True):
        # A host may be called `max`, and then it has several GPUs or runs.
        alone = units[place[:-1]] == runs[place] == 1
        by_node = not labels.isdisjoint(place[:-1]) and (alone or not all(place))
        by_unit = place[-1] in labels and place[-1] not in place[:-1] and units[place[:-1]] > 1
        if by_node or by_unit or (not all(place) and any(map(is_label, row.values))):
            found.add(row.line)
    return found


def _ends_with_sum(values: list[float | None]) -> bool:
    """So a total is known in any language, or with no label."""
    *above, last = values
    known = list(filter(None, above))
    return len(known) > 3 and math.isclose(last or 0, sum(known), rel_tol=1e-3)


def _values(table: Table, columns: Columns) -> tuple[list[float | None], str]:
    """And what they measure."""
    texts = table.column(columns.value)
    others = (value for row in table.rows[:100] for value in row.values)
    mark = decimal_mark(texts, columns.decimal, table.delimiter, others)
    if not mark and all(re.fullmatch(TWO_READINGS, t) and "." in t for t in filter(None, texts)):
        mark = "."  # both readings give the same ratios
    values: list[float | None] = []
    with_unit: dict[bool, str] = {}
    for row, text in zip(table.rows, texts, strict=True):
        found = f"line {row.line}: {columns.value} is {text[:40]!r}"
        try:
            seconds = None if columns.is_rate or looks_numeric(text) else parse_duration(text, mark)
            number = parse_number(text, mark) if seconds is None else seconds
        except TwoReadings as error:
            advice = "which could be a whole number or not. Add --decimal comma or point."
            raise UserError(f"{found}, {advice}") from error
        except UserError as error:
            raise UserError(f"{found}, not a number. Correct it, or leave it empty.") from error
        absent = number is None or number.is_nan()
        values.append(None if number is None or absent else positive(float(number)))
        if not absent:
            if values[-1] is None:
                raise UserError(f"{found}, but must be above 0. Leave it empty if the run failed.")
            with_unit.setdefault(seconds is not None, found)
    if len(with_unit) > 1:
        raise UserError(f"{', and on '.join(with_unit.values())}. Give all times a unit, or none.")
    return values, f"{columns.value} in seconds" if True in with_unit else columns.value


def _parts(table: Table, columns: Columns, values: list[float | None]) -> list[Part | None]:
    """None for a remark, which has neither all the names nor a value."""
    names = [*columns.node, columns.unit]
    places: list[tuple[str, str] | None] = []
    rows = zip(*map(table.column, names), strict=True)
    hosts: dict[str, str] = {}  # a host's name has no case, so its first spelling stands for all
    for line, row, value in zip((row.line for row in table.rows), rows, values, strict=True):
        if not all(row) and value is not None:
            raise UserError(
                f"line {line} has no {names[row.index('')]}. Fill it in, or remove the line."
            )
        # pandas writes whole numbers as 1.0 once their column has a gap.
        *node, unit = (re.sub(r"^(\d+)[.,]0$", r"\1", name) for name in row)
        host = hosts.setdefault("-".join(node).casefold(), "-".join(node))
        places.append((host, unit) if all(row) else None)
    known = set(filter(None, places))
    # An index such as 0 names a GPU only together with its node.
    units = {unit for _, unit in known}
    alone = len(units) == len(known) and not all(map(str.isdigit, units))
    whole_nodes = plain(columns.unit) in map(plain, columns.node)
    parts = {
        (node, unit): Part(node, "node", (node,))
        if whole_nodes
        else Part(unit if alone else f"{node}:{unit}", "gpu", (node,))
        for node, unit in known
    }
    return [parts[place] if place else None for place in places]


def _header_like(pattern: str, headers: list[str]) -> str | None:
    return next((header for header in headers if re.fullmatch(pattern, plain(header))), None)


def _kinds(
    table: Table, spare: list[str], parts: list[Part | None]
) -> tuple[dict[str, list[str]], list[list[str]]]:
    """The columns that tell unlike rows apart, and those that state the card."""
    most = min(len({part.nodes for part in parts if part}), len(set(parts)) / 2)
    kinds, cards = {}, []
    for header in spare:
        values = table.column(header)
        different = set(values) - {""}
        if not different or any(value.startswith(("cuda", "/")) for value in different):
            continue
        named = {value: " ".join(_CARD.findall(value)) for value in different}
        states_cards = all(named.values())
        is_card_header = bool(re.fullmatch(_CARD_HEADER, plain(header)))
        if is_card_header or re.fullmatch(_KIND_HEADER, plain(header)):
            # A name for each GPU, such as `gpu0` or `n1-3`, is not that of its model.
            if len(different) > max(most, 1) and not states_cards:
                continue
        elif states_cards:
            # Only the card's name counts, as in `gpu:a100:2` or in a list of a node's features.
            values = [named.get(value, "") for value in values]
            # `a100_40` and `a100_80` may differ in more than their names.
            states_cards = len(set(named.values())) == len(named)
        else:
            continue
        if states_cards or (is_card_header and not all(map(_is_place, different))):
            cards.append(values)
        if len(set(values)) > 1:
            kinds[header] = values
    return kinds, cards


def _is_place(name: str) -> bool:
    return bool(re.fullmatch(r"(gpu|cpu|device)?\d?", plain(name)))


def _labels(kinds: list[list[str]], rows: int) -> list[str]:
    """The group of each row. Its first spelling stands for those that differ only in case."""
    if not kinds:
        return ["the fleet"] * rows
    first: dict[str, str] = {}
    labels = (", ".join(filter(None, row)) or "no stated model" for row in zip(*kinds, strict=True))
    return [first.setdefault(label.casefold(), label) for label in labels]


def _readings(texts: list[str]) -> list[float | None]:
    """Sensors only suggest a cause, so one that cannot be read is just unknown."""
    bare = {text: re.sub(r"^x|\s*(mhz|w|°?c|x)$", "", text.lower()) for text in set(texts)}
    mark = decimal_mark(bare.values(), None)
    numbers: dict[str, float | None] = {}
    for text, digits in bare.items():
        with suppress(UserError):
            number = parse_number(digits, mark)
            numbers[text] = None if number is None else positive(float(number))
    return [numbers.get(text) for text in texts]

"""A site's table of timings as a fleet: one row is one run on one unit."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from trainmark.analysis.findings import some_of
from trainmark.analysis.fleet.measured import Fleet, Group, Measured, Missing, Part
from trainmark.analysis.grouping import grouped
from trainmark.analysis.run import positive
from trainmark.importers.fleet_table import Table, read_table
from trainmark.importers.headers import plain
from trainmark.importers.numbers import decimal_mark, looks_numeric, parse_number
from trainmark.spec.errors import UserError

_SENSOR_HEADERS = {
    "gpu_clock_mhz": r"(gpu|sm)?(clock|freq|frequency)(mhz)?|clocks(current)?sm(mhz)?",
    "gpu_power_limit_w": r"(gpu|enforced)?power(limit|cap)(w|watts)?",
    "gpu_temperature_c": r"(gpu)?(temp|temperature)(gpu)?c?",
    "gpu_link_width": r"(gpu|pcie)?linkwidth(current)?|pciewidth",
}
_DRIVER_HEADER = r"(nvidia|gpu)?driver(version)?"
_MODEL_HEADER = r"(gpu|device|card)?(model|product)(name)?|(gpu|device|card)(name|type)|hardware"
_MODEL_NAME = re.compile(
    r"((nvidia|tesla|quadro|geforce|rtx|instinct).*|g?[abhpv][12]00|[al]40s?|[lt]4|mi\d{3}x?)"
    r"([ _-](sxm|pcie|nvl|\d+ ?gb).*)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Columns:
    node: tuple[str, ...]
    unit: str
    value: str
    is_rate: bool = False
    model: tuple[str, ...] = ()
    decimal: str | None = None  # "point" or "comma"

    @property
    def named(self) -> list[str]:
        return [*self.node, self.unit, self.value, *self.model]


def read_fleet(path: Path, columns: Columns) -> Fleet:
    try:
        return _fleet(path.name, read_table(path, columns.named), columns)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


def _fleet(name: str, table: Table, columns: Columns) -> Fleet:
    values = _values(table, columns)
    parts = _parts(table, columns, values)
    spare = [h for h in table.headers if plain(h) not in map(plain, columns.named)]
    spare = [header for header in spare if header and table.headers.count(header) == 1]
    model = [*columns.model] or _model_columns(table, spare, parts)
    labels = [", ".join(row) for row in zip(*map(table.column, model), strict=True)]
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

    default = "no stated model" if model else "the fleet"
    by_unit = grouped(
        ((labels[n] if model and labels[n] else default, part), n)
        for n, part in enumerate(parts)
        if part
    )
    units = [(label, measured(part, rows)) for (label, part), rows in by_unit.items()]
    by_model = grouped((label, unit) for label, unit in units if unit.times)
    empty = [str(line) for line, value in zip(table.lines, values, strict=True) if value is None]
    read = [*sensors.values(), *filter(None, [driver])]
    notes = {
        f"Lines with no value of {columns.value} are left out: {some_of(empty, 8)}.": empty,
        f"Each unit is compared with those of the same {' and '.join(model)}.": model,
        f"Likely causes come from these columns: {', '.join(read)}.": read,
    }
    return Fleet(
        name,
        [Group(label, alike) for label, alike in by_model.items()],
        columns.value,
        columns.is_rate,
        missing=[
            Missing(unit.part, f"It has no value of {columns.value}.", label)
            for label, unit in units
            if not unit.times
        ],
        notes=[note for note, applies in notes.items() if applies],
    )


def _values(table: Table, columns: Columns) -> list[float | None]:
    texts = table.column(columns.value)
    mark = decimal_mark(texts, columns.decimal)
    # A spreadsheet that writes semicolons also writes 1.234 for a thousand and more.
    whole = [text for text in texts if re.fullmatch(r"\d{1,3}(\.\d{3})?", text)]
    if table.delimiter == ";" and not columns.decimal and len(whole) == sum(map(bool, texts)):
        mark = mark if len({"." in text for text in whole}) == 1 else None
    values: list[float | None] = []
    for line, text in zip(table.lines, texts, strict=True):
        found = f"line {line}: {columns.value} is {text[:40]!r}"
        try:
            number = parse_number(text, mark)
        except UserError as error:
            if mark is None and looks_numeric(text):
                advice = "which could be a whole number or not. Add --decimal comma or point."
            else:
                advice = "not a number. Correct it, or leave it empty."
            raise UserError(f"{found}, {advice}") from error
        absent = number is None or number.is_nan()
        values.append(None if number is None or absent else positive(float(number)))
        if values[-1] is None and not absent:
            raise UserError(f"{found}, but must be above 0. Leave it empty if the run failed.")
    return values


def _parts(table: Table, columns: Columns, values: list[float | None]) -> list[Part | None]:
    """None for a remark, which has neither all the names nor a value."""
    names = [*columns.node, columns.unit]
    places: list[tuple[str, str] | None] = []
    rows = zip(*map(table.column, names), strict=True)
    for line, row, value in zip(table.lines, rows, values, strict=True):
        if not all(row) and value is not None:
            raise UserError(
                f"line {line} has no {names[row.index('')]}. Fill it in, or remove the line."
            )
        places.append(("-".join(row[:-1]), row[-1]) if all(row) else None)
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


def _model_columns(table: Table, spare: list[str], parts: list[Part | None]) -> list[str]:
    """Compared with a faster model, every card of a slower one would be named."""
    most = min(len({part.nodes for part in parts if part}), len(set(parts)) / 2)

    def is_model(header: str) -> bool:
        values = set(table.column(header)) - {""}
        if not 1 < len(values) <= most:
            return False
        if re.fullmatch(_MODEL_HEADER, plain(header)):
            return not any(value.startswith(("cuda:", "/")) for value in values)
        return all(map(_MODEL_NAME.fullmatch, values))

    return [header for header in spare if is_model(header)]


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

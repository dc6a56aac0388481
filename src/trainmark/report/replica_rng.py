"""The table of the replica-rng study: what each kind of generator draws on two replicas."""

from dataclasses import astuple, dataclass, fields
from pathlib import Path

import msgspec

from trainmark.paths import StudyFolder
from trainmark.report.tables.csv_files import Csv
from trainmark.report.tables.display import Column, Field, Table, markdown
from trainmark.report.tables.latex import latex
from trainmark.report.terminal import print_table
from trainmark.spec.errors import UserError
from trainmark.spec.files import write_atomically


@dataclass(frozen=True)
class Case:
    generator: str
    replicas: str
    reproduced: bool | None
    detail: str = ""


@dataclass(frozen=True)
class Observed:
    software: dict[str, str]
    cases: list[Case]


def write_table(observed: Path, folder: StudyFolder) -> None:
    """As tables/summary.csv, .md and .tex, and on the terminal."""
    try:
        seen = msgspec.json.decode(observed.read_bytes(), type=Observed)
    except (OSError, msgspec.DecodeError) as error:
        raise UserError(f"{observed} cannot be used: {error}. Delete it and run again.") from error
    software = ", ".join(f"{name} {version}" for name, version in sorted(seen.software.items()))
    words = {True: "yes", False: "no", None: ""}
    columns = [
        Column("Generator", [Field(case.generator) for case in seen.cases]),
        Column("Replicas' draws", [Field(case.replicas) for case in seen.cases]),
        Column("Reproduced", [Field(words[case.reproduced]) for case in seen.cases]),
        Column("Detail", [Field(case.detail) for case in seen.cases], essential=False),
    ]
    notes = ["Reproduced: a second process drew the same numbers.", f"Observed with {software}."]
    table = Table(folder.root.resolve().name, columns, notes)
    header = [*(field.name for field in fields(Case)), "software"]
    cases = Csv(header, [[*astuple(case), software] for case in seen.cases])
    cases.write(folder.tables / "summary.csv")
    write_atomically(folder.tables / "summary.md", markdown(table))
    write_atomically(folder.tables / "summary.tex", latex(table.narrow()))
    print_table(table.narrow())

"""Earlier releases stored secrets and the home path. What is made from their folders has none."""

from dataclasses import replace
from functools import cache

from trainmark.records.manifest import Entry, Manifest
from trainmark.records.read import StoredRecords
from trainmark.records.record import Record
from trainmark.records.write import filtered
from trainmark.spec.cell import Cell
from trainmark.spec.commands import secrets_by_place
from trainmark.spec.secrets import Secrets, each_secret, known_secrets

STILL_STORED = (
    "An earlier trainmark stored secrets in this folder. The tables leave them out, but its other "
    "files still have them. Change those secrets before you share the folder."
)


def without_secrets(
    manifest: Manifest | None, on_disk: StoredRecords
) -> tuple[Manifest | None, StoredRecords, list[str]]:
    """As they would be stored today but for their hashes, and a note if that took any out."""
    records = [record for each in on_disk.records.values() for record in each]
    secrets, found_any = _secrets_in(records, manifest.cells if manifest else [])
    text = cache(secrets.filtered)

    @cache
    def cell_of(cell: Cell) -> Cell:
        return cell.moved({a: secrets.concealed(cell.value(a), a) for a, _ in cell.dotted})

    def renamed(path: str, cell: Cell) -> str:
        """A name may hold a secret that was cut or respelled."""
        return path.replace(cell.name, cell_of(cell).name) if cell.dotted else path

    def record_of(record: Record) -> Record:
        spec, network, launch = record.spec, record.spec.network, record.launch
        if spec.cell.dotted or network.command or network.args:
            command = tuple(secrets.concealed(list(network.command)))
            network = replace(network, command=command, args=secrets.concealed(network.args))
            record = replace(
                record,
                spec=replace(spec, cell=cell_of(spec.cell), network=network),
                launch=replace(launch, log=launch.log and renamed(launch.log, spec.cell)),
            )
        return record if record.revision else filtered(record, text)  # or it was, when stored

    by_key: dict[str, list[Record]] = {}
    for key, stored in on_disk.records.items():
        by_key.setdefault(renamed(key, stored[0].spec.cell), []).extend(map(record_of, stored))
    problems = on_disk.problems
    if manifest:
        for entry in manifest.cells if problems else ():
            problems = [renamed(problem, entry.cell) for problem in problems]
        manifest = replace(
            manifest,
            description=text(manifest.description),
            baseline=secrets.concealed(manifest.baseline),
            labels={secrets.concealed(key): text(label) for key, label in manifest.labels.items()},
            cells=[
                replace(e, cell=cell_of(e.cell), key=renamed(e.key, e.cell), reason=text(e.reason))
                for e in manifest.cells
            ],
        )
    return manifest, StoredRecords(by_key, problems), [STILL_STORED] if found_any else []


def _secrets_in(records: list[Record], entries: list[Entry]) -> tuple[Secrets, bool]:
    cells = {*(record.spec.cell for record in records), *(entry.cell for entry in entries)}
    levels = {(axis, cell.value(axis)) for cell in cells for axis, _ in cell.dotted}
    found = {secret for axis, level in levels for secret in each_secret(level, axis)}
    found |= set(each_secret(list({record.reason for record in records})))
    placed: list[tuple[str, str]] = []
    networks = (record.spec.network for record in records)
    for network in {repr((n.command, n.args)): n for n in networks}.values():
        found |= {*each_secret(list(network.command)), *each_secret(network.args)}
        placed += secrets_by_place(network.command, network.args.items())
    return known_secrets(found, placed), bool(found or placed)

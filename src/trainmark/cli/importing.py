"""`trainmark import`: existing training histories become records of a study."""

from dataclasses import replace
from pathlib import Path

from trainmark.analysis.labels import one_line
from trainmark.importers.settings import parse_settings
from trainmark.importers.store import Shelved, Shelving, manifest_with, read_history
from trainmark.records.manifest import write_manifest
from trainmark.records.read import read_shelf
from trainmark.report.outputs import write_tables
from trainmark.spec.errors import UserError
from trainmark.spec.paths import StudyFolder


def import_files(
    files: list[Path],
    folder: StudyFolder,
    settings: list[str],
    target_accuracy: float | None,
    encoding: str | None = None,
) -> None:
    """Nothing is stored unless every file can be read."""
    if target_accuracy is not None and not 0 <= target_accuracy <= 1:
        raise UserError(f"--target-accuracy {target_accuracy:g}: give a fraction, such as 0.94.")
    given = parse_settings([*settings, *([f"encoding={encoding}"] if encoding else [])])
    read = [read_history(path, given) for path in files]
    shelved: Shelved = read_shelf(folder).records
    manifest = manifest_with(folder, shelved, [record for record, _ in read], given)
    if target_accuracy is not None:
        manifest = replace(manifest, target_accuracy=target_accuracy)
    shelving = Shelving(folder, shelved)
    try:
        for path, (record, remarks) in zip(files, read, strict=True):
            outcome = shelving.add(record, given.repeat)
            print(one_line(" ".join([f"{path}: {outcome}", *remarks])))
        write_manifest(folder, manifest)
        write_tables(folder)
    except OSError as error:
        raise UserError(
            f"{folder.root} cannot be written ({error.strerror}). Choose another --into."
        ) from error
    print(
        f"Tables: {folder.tables}\nFor the figures and the report: trainmark report {folder.root}"
    )

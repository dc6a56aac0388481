import pytest

from trainmark.analysis.load import load_results
from trainmark.paths import StudyFolder
from trainmark.tools.imports.settings import parse_settings
from trainmark.tools.imports.store import import_files, read_history

AXES = ["network=n", "device=gpu", "batch=32"]


@pytest.fixture
def saved(tmp_path):
    """A path stays as it is, and a text becomes a file."""

    def save(source, name="log.txt"):
        if not isinstance(source, str):
            return source
        (tmp_path / name).write_text(source)
        return tmp_path / name

    return save


@pytest.fixture
def read(saved):
    """The record of a log, and all that is said about it."""

    def run(source, *pairs):
        record, remarks = read_history(saved(source), parse_settings([*AXES, *pairs]))
        return record, " ".join(remarks)

    return run


@pytest.fixture
def history(read):
    return lambda source, *pairs: read(source, *pairs)[0].history


@pytest.fixture
def runs_after(saved, tmp_path):
    """The runs that count in one folder, once these logs are added to it."""

    def run(*sources, pairs=()):
        folder = StudyFolder(tmp_path / "study")
        files = [saved(source, f"{number}.txt") for number, source in enumerate(sources)]
        import_files(files, folder, [*AXES, *pairs], None)
        return [run for cell in load_results(folder).cells for run in cell.runs]

    return run

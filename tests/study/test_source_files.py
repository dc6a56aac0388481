"""An edit to anything that a network's code uses makes its runs stale, and no other edit does."""

from pathlib import Path

import pytest

from trainmark.spec.errors import UserError
from trainmark.study.config import Network
from trainmark.study.sources import identify

FILES = ("nets/hp.json", "nets/conf/hp.yaml", "table.npy", "nets/blocks.py", "lib/parts.py")
FILES += ("nets/log.txt", "helper.py")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in FILES:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("1")


def that_count(code, path="nets/model.py", source="nets/model.py:build", **keys):
    Path(path).write_text(f"{code}\ndef build(): ...\n")
    counting = []
    for name in FILES:
        before = identify(Network(source=source, **keys))[0]
        Path(name).write_text("2")
        counting += [name] * (identify(Network(source=source, **keys))[0] != before)
    return counting


@pytest.mark.parametrize(
    ("code", "file"),
    [
        ("json.load(open(Path(__file__).with_name('hp.json')))", "nets/hp.json"),
        ("HP = Path(__file__).parent / 'conf' / 'hp.yaml'\nHP.read_text()", "nets/conf/hp.yaml"),
        ("open(os.path.join(os.path.dirname(__file__), 'hp.json'), 'rb')", "nets/hp.json"),
        ("def table(path='table.npy'): return np.load(path)", "table.npy"),
        ("importlib.import_module('blocks')", "nets/blocks.py"),
        (
            "sys.path.insert(0, str(Path(__file__).parents[1] / 'lib'))\nimport parts",
            "lib/parts.py",
        ),
    ],
)
def test_what_the_code_names_is_found(code, file):
    assert that_count(code) == [file]


def test_what_a_module_of_the_working_folder_imports_is_found():
    assert that_count("import helper", "mine.py", "mine:build") == ["helper.py"]


def test_a_file_that_it_writes_or_only_mentions_does_not_count():
    code = "open('nets/log.txt', 'a')\nPath('nets/log.txt').write_text('x')\nprint('hp.json')"
    assert that_count(code) == []


def test_files_names_the_rest():
    assert that_count("", files=["nets/conf", "*.npy"]) == ["nets/conf/hp.yaml", "table.npy"]
    with pytest.raises(UserError, match=r"files: there is no file .*absent\.json"):
        that_count("", files="absent.json")

"""Each released public name imports from its old module, and takes the same arguments."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import public_names

NAMES = Path(__file__).with_name("names.txt").read_text().splitlines()
# Only helpers that no doc offered, each with the library that does its job now.
GONE = {"trainmark.analysis.importers.table": "pandas.DataFrame"}


def broken(lines):
    # In a process of its own, as the frameworks' imports would outlast this test.
    command = [sys.executable, "-P", public_names.__file__, "-"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def kept(*, in_the_image):
    """A module or a class in GONE takes all that it holds with it."""
    return [
        line
        for line in NAMES
        if line.startswith(("trainmark.worker", "trainmark.networks")) == in_the_image
        and not any(re.match(rf"{re.escape(name)}($|[.:(])", line) for name in GONE)
    ]


def test_the_names_that_need_no_framework():
    assert broken(kept(in_the_image=False)) == []


@pytest.mark.slow
def test_the_names_of_the_worker_and_the_networks():
    assert broken(kept(in_the_image=True)) == []


def test_only_released_names_are_listed_as_gone():
    assert set(GONE) <= {line.partition("(")[0] for line in NAMES}


def test_a_missing_module_or_name_is_noticed():
    lines = ["trainmark.absent", "trainmark.errors:absent", "trainmark.errors:UserError.absent"]
    assert len(broken(lines)) == 3


@pytest.mark.parametrize(
    "now",
    [
        lambda a, *, c: 0,
        lambda a, b, *, c: 0,
        lambda a, other=0, *, c: 0,
        lambda a, new=0, b=0, *, c: 0,
        lambda a, /, b=0, *, c: 0,
        lambda a, b=0: 0,
        lambda a, b=0, *, c, new: 0,
    ],
)
def test_only_a_new_optional_parameter_is_allowed(now):
    public_names.check_calls("a, b=, *, c", inspect.signature(lambda a, b=0, new=0, *, c=0: 0))
    with pytest.raises(TypeError):
        public_names.check_calls("a, b=, *, c", inspect.signature(now))


def test_an_old_module_is_the_new_one_and_not_a_copy():
    from trainmark.analysis.figures import catalogue
    from trainmark.errors import UserError

    from trainmark import paths

    assert paths is sys.modules["trainmark.spec.paths"]
    assert catalogue is sys.modules["trainmark.report.figures.catalogue"]
    assert UserError is sys.modules["trainmark.spec.errors"].UserError

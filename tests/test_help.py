import re

from typer.main import get_command
from typer.testing import CliRunner

from trainmark.cli import QUESTIONS, app


def test_help_lists_every_command_under_its_question():
    listed = [name for names in QUESTIONS.values() for name in names]
    assert sorted(listed) == sorted(get_command(app).commands)
    shown = CliRunner().invoke(app, ["--help"], env={"COLUMNS": "200"}).stdout
    order = [
        part
        for heading, names in QUESTIONS.items()
        if names
        for part in (re.escape(heading), *(rf"(?m:^\W+{name}  )" for name in names))
    ]
    assert re.search(".*".join(order), shown, re.DOTALL)

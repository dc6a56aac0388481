import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass(frozen=True)
class Copy:
    """A copy of the released study folder, in which commands run as a user types them."""

    root: Path

    def start(self, *command, **streams):
        return subprocess.Popen(
            [sys.executable, "-m", *map(str, command)],
            cwd=self.root,
            env=os.environ | {"TRAINMARK_LOCK": str(self.root / "host.lock")},
            text=True,
            **streams,
        )

    def run(self, *command, status=0):
        process = self.start(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        output, errors = process.communicate()
        assert process.returncode == status, output + errors
        return output or errors

    def records(self):
        return {path: path.read_bytes() for path in self.root.glob("results/*/runs/*/*.json")}


@pytest.fixture
def here(tmp_path):
    return Copy(shutil.copytree(Path(__file__).with_name("folder"), tmp_path / "my study"))

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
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

    def claim_checkpoints(self, hardware):
        """One from another processor is dropped on purpose, so they must name this one."""
        steps = []
        for path in self.root.glob("results/paused/.work/*/checkpoint-*.npz"):
            with np.load(path) as archive:
                arrays = dict(archive)
            progress = json.loads(arrays["progress"].item()) | {"hardware": hardware}
            np.savez(path, **arrays | {"progress": json.dumps(progress)})
            steps.append(progress["step"])
        return max(steps)


@pytest.fixture
def folder():
    return Path(__file__).with_name("folder")


@pytest.fixture
def here(folder, tmp_path):
    return Copy(shutil.copytree(folder, tmp_path / "my study"))

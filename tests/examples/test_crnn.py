import csv
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from trainmark.paths import ASSETS

EXAMPLE = ASSETS / "examples" / "crnn"
pytestmark = pytest.mark.slow


def table(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines()))


def test_a_strip_counts_only_if_all_of_it_is_read():
    strip_accuracy = runpy.run_path(str(EXAMPLE / "model.py"))["strip_accuracy"]
    frames = {
        (3, 3, 0, 3, 5, 5): 1,
        (0, 3, 0, 3, 0, 5): 1,
        (3, 3, 3, 3, 5, 0): 0,  # the repeat needs a blank
        (3, 0, 3, 5, 0, 5): 0,
        (3, 0, 3, 4, 0, 0): 0,
        (0, 0, 0, 0, 0, 0): 0,
    }
    logits = np.eye(11, dtype=np.float32)[np.array(list(frames))]
    targets = np.tile(np.array([3, 3, 5, 0], np.int32), (len(frames), 1))
    assert np.array(strip_accuracy(targets, logits)).tolist() == list(frames.values())


def test_the_reader_learns_on_one_and_two_replicas_as_its_readme_says(tmp_path):
    def python(*arguments) -> None:
        subprocess.run([sys.executable, *arguments], cwd=tmp_path, check=True)

    shutil.copytree(EXAMPLE, tmp_path / "examples" / "crnn")
    (tmp_path / "once.yaml").write_text("runtime: host\nstudies: {crnn: {repeats: 1}}\n")
    python("examples/crnn/make_strips.py")
    snakemake = ["-m", "snakemake", "--snakefile", ASSETS / "Snakefile", "--cores", "all"]
    python(*snakemake, "--configfile", "examples/crnn/config.yaml", "once.yaml")

    tables = tmp_path / "results" / "crnn" / "tables"
    cells, epochs = table(tables / "summary.csv"), table(tables / "history.csv")
    assert {cell["device"]: cell["status"] for cell in cells} == {"cpu": "ok", "cpu-x2": "ok"}
    for cell in cells:
        losses = [float(row["loss"]) for row in epochs if row["device"] == cell["device"]]
        assert losses[-1] < losses[0] / 2
        assert float(cell["accuracy"]) > 0.25  # a guess reads at most 1 strip in 300

import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from trainmark.spec.paths import ASSETS
from trainmark.workflow.starter import start_folder


@pytest.mark.slow
def test_following_the_page_leads_to_a_report(tmp_path):
    page = (ASSETS / "docs/own-model.md").read_text()
    _, model, config, commands = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    start_folder(tmp_path)
    (tmp_path / "model.py").write_text(model)
    (tmp_path / "mine.yaml").write_text(config)
    random = np.random.RandomState(0)
    for name, darkest in (("day", 128), ("night", 0)):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(60):
            pixels = random.randint(darkest, darkest + 128, (40, 30 + number, 3), np.uint8)
            Image.fromarray(pixels).save(tmp_path / "photos" / name / f"{number}.jpg")

    for command in commands.splitlines():
        briefly = ["--config", "runtime=host", "studies={mine: {repeats: 1}}"]
        subprocess.run(
            [sys.executable, "-m", *shlex.split(command, comments=True), *briefly],
            cwd=tmp_path,
            env=os.environ | {"TRAINMARK_LOCK": str(tmp_path / "lock")},
            check=True,
        )
    assert (tmp_path / "results/mine/tables/runs.csv").read_text().count(",ok,") >= 2
    assert "mine" in (tmp_path / "results/mine/report.html").read_text()

"""trainmark as a user gets it: installed in a new environment, far from the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.workflows import TINY

from trainmark.spec.errors import UserError
from trainmark.spec.paths import ASSETS
from trainmark.workflow.starter import snakemake_command, start_folder

UV = Path(sys.executable).with_name("uv")


def test_init_overwrites_nothing(tmp_path):
    config = tmp_path / "config/config.yaml"
    config.parent.mkdir()
    config.write_text("run: mine")
    written = start_folder(tmp_path)
    assert config.read_text() == "run: mine"
    assert [path for path, new in written.items() if not new] == [config]
    assert {tmp_path / "Snakefile", tmp_path / "profiles/slurm/config.yaml"} <= written.keys()


def test_run_takes_all_cores_unless_told_otherwise(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="trainmark init"):
        snakemake_command([])
    start_folder(tmp_path)
    assert snakemake_command(["--config", "run=check"])[3:5] == ["--cores", "all"]
    assert snakemake_command(["-c1"])[3:] == ["-c1"]


def wheel(folder):
    subprocess.run([UV, "build", "--quiet", "--wheel", "-o", folder, ASSETS], check=True)
    return next(folder.glob("*.whl"))


def git_url(folder):
    return f"git+{ASSETS.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "command"),
    [(wheel, ["trainmark", "run"]), (git_url, ["snakemake", "--cores", "all"])],
    ids=["wheel", "git"],
)
def test_an_installed_package_goes_from_init_to_figures(tmp_path, source, command):
    environment, study = tmp_path / "venv", tmp_path / "my study"
    locked = tmp_path / "locked.txt"  # so that a new release elsewhere cannot fail this test
    export = [UV, "export", "--frozen", "--no-hashes", "--no-emit-project", "--no-dev"]
    locked.write_bytes(subprocess.check_output(export, cwd=ASSETS))
    subprocess.run([UV, "venv", "--quiet", "--python", sys.executable, environment], check=True)
    install = [UV, "pip", "install", "--quiet", "--python", environment, "-c", locked]
    subprocess.run([*install, source(tmp_path)], cwd=tmp_path, check=True)

    programs = environment / "bin"
    subprocess.run([programs / "trainmark", "init", study], check=True)
    tiny = {"run": "tiny", "runtime": "host", "studies": {"tiny": TINY}}
    (study / "tiny.yaml").write_text(json.dumps(tiny))
    subprocess.run(
        [programs / command[0], *command[1:], "--configfile", "tiny.yaml"],
        cwd=study,
        env=os.environ | {"TRAINMARK_LOCK": str(tmp_path / "lock")},
        check=True,
    )
    assert ",ok," in (study / "results/tiny/tables/summary.csv").read_text()
    assert list(study.glob("results/tiny/figures/*.pdf"))

"""trainmark as a user gets it: installed in a new environment, far from the checkout."""

import ast
import json
import os
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from itertools import chain
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support.workflows import TINY

from trainmark.paths import ASSETS
from trainmark.spec.errors import UserError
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


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "command"),
    [(wheel, ["trainmark", "run"]), (git_url, ["snakemake", "--cores", "all"])],
    ids=["wheel", "git"],
)
def test_a_light_install_goes_from_init_to_figures(tmp_path, cache, source, command):
    environment, study = tmp_path / "venv", tmp_path / "my study"
    locked = tmp_path / "locked.txt"  # so that a new release elsewhere cannot fail this test
    export = [UV, "export", "--frozen", "--no-hashes", "--no-emit-project", "--no-dev"]
    locked.write_bytes(subprocess.check_output(export, cwd=ASSETS))
    subprocess.run([UV, "venv", "--quiet", "--python", sys.executable, environment], check=True)
    install = [UV, "pip", "install", "--quiet", "--python", environment, "-c", locked]
    subprocess.run([*install, source(tmp_path)], cwd=tmp_path, check=True)
    files = [path for path in environment.rglob("*") if path.is_file() and not path.is_symlink()]
    assert sum(path.stat().st_size for path in files) < 550 * 10**6  # bytecode adds 150 MB
    assert not list(environment.glob("lib/*/site-packages/keras"))

    programs = environment / "bin"
    subprocess.run([programs / "trainmark", "init", study], check=True)
    tiny = {"run": "tiny", "runtime": "host", "cache": str(cache), "trace": True}
    (study / "tiny.yaml").write_text(json.dumps(tiny | {"studies": {"tiny": TINY}}))
    subprocess.run(
        [programs / command[0], *command[1:], "--configfile", "tiny.yaml"],
        cwd=study,
        env=os.environ | {"TRAINMARK_LOCK": str(tmp_path / "lock"), "PYTHONDONTWRITEBYTECODE": ""},
        check=True,
    )
    results = study / "results/tiny"
    assert ",ok," in (results / "tables/summary.csv").read_text()
    assert (results / "recipe/locks/cpu.txt").read_text() == (ASSETS / "envs/cpu.txt").read_text()
    assert list(results.glob("figures/*.pdf"))
    assert list(results.glob("traces/*.json"))


def test_all_that_the_package_imports_is_declared():
    project = tomllib.loads((ASSETS / "pyproject.toml").read_text())["project"]
    needs = chain(project["dependencies"], *project["optional-dependencies"].values())
    declared = {canonicalize_name(Requirement(need).name) for need in needs}
    sources = [*ASSETS.glob("src/**/*.py"), *ASSETS.glob("workflow/scripts/*.py")]
    nodes = [node for path in sources for node in ast.walk(ast.parse(path.read_text()))]
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
    outside = {name.partition(".")[0] for name in names} - {"trainmark", *sys.stdlib_module_names}
    homes = packages_distributions()
    for name in outside:
        found = {canonicalize_name(each).removesuffix("-cpu") for each in homes.get(name, [name])}
        assert found & declared, name

"""`trainmark bench`, as a user runs it."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from support.leaks import leaks

import trainmark
from trainmark.machine.git import make_tree
from trainmark.spec.errors import UserError
from trainmark.tools.bench.variants import variants_of

SLEEPER = """
import sys, time
from trainmark import timed
print(sys.argv, sys.prefix)
for _ in timed([["a text"] * 4] * 9999):
    time.sleep(float(sys.argv[1]))
"""
QUICK = ("--seconds", "0.3", "--repeats", "3")


def bench(folder, *arguments, **variables):
    own = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    own["TRAINMARK_LOCK"] = str(folder.parent / f"{folder.name}.lock")
    command = [sys.executable, "-m", "trainmark", "bench", *arguments]
    environment = os.environ | own | variables
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()


def test_variants_come_in_the_order_given_and_twins_are_told_apart():
    found = variants_of(["a {w} {other}", "b", "b"], ["w=0, 2\\,3"], "main,.", [])
    assert [each.name for each in found[:3]] == [
        "a 0 {other} (main)",
        "a 0 {other} (working tree)",
        "a 2,3 {other} (main)",
    ]
    assert found[-1].name == "b (working tree) #2"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ((["python", "train.py"], [], None, []), "in quotes"),
        ((["a"], ["w=1,2"], None, []), "no command has {w}"),
        ((["a"], [], "main,,HEAD", []), "between commas"),
        ((["a {w}"], ["w=" + "1," * 99], None, []), "over the limit"),
    ],
)
def test_a_mistake_on_the_command_line_is_named(arguments, said):
    with pytest.raises(UserError, match=said):
        variants_of(*arguments)


def test_a_slower_command_and_one_that_crashes_are_a_regression_in_an_ordinary_folder(tmp_path):
    (tmp_path / "train.py").write_text(SLEEPER)
    (tmp_path / "config").mkdir()
    (tmp_path / "config/config.yaml").write_text("of: another program")
    command = "A=1 python train.py {s} --token Made4Up0123456789 '{a}'"
    arguments = [command, "-L", "s", "0.01,0.06,fast", *QUICK, "--into", "my results"]
    ended = bench(tmp_path, *arguments, "--json")
    found = json.loads(ended.stdout)
    assert (ended.returncode, found["verdict"]) == (1, "regression"), ended.stderr
    first, slower, crashed = found["commands"]
    assert (first["speedup_verdict"], first["samples_per_step"]) == ("baseline", 4)
    assert (slower["speedup_verdict"], slower["audit"]) == ("slower", "unknown")
    assert slower["speedup_low"] < slower["speedup"] < slower["speedup_high"] < 1
    assert (crashed["status"], crashed["runs"]) == ("failed", 1)
    assert "could not convert string to float" in crashed["reason"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config", "my results", "train.py"]
    assert leaks(tmp_path / "my results", "Made4Up") == []
    assert list(trainmark.load(tmp_path / "my results").summary.status) == ["ok", "ok", "failed"]

    again = bench(tmp_path, *arguments, "--markdown")
    assert again.stdout.startswith("**`A=1 python train.py fast")
    assert "| Command | Status | Step (ms) |" in again.stdout
    assert len(list(tmp_path.glob("my results/runs/command-1*/*.json"))) == 3


def test_nothing_is_written_for_a_command_that_cannot_run(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/mine.txt").write_text("")
    for arguments, said in [
        (["python absent.py"], "there is no file absent.py"),
        (["true", "--commits", "main"], "not in a git repository"),
        (["true", "--python", "absent/bin/python"], "cannot be run"),
        (["true", "--into", "data"], "is not empty"),
    ]:
        ended = bench(tmp_path, *arguments)
        assert (ended.returncode, said in ended.stderr) == (2, True), ended.stderr
    assert [path.name for path in tmp_path.rglob("*")] == ["data", "mine.txt"]


def test_each_commit_imports_its_own_code_beside_the_untracked_data(tmp_path):
    (repository := tmp_path / "repository").mkdir()
    (package := repository / "src/mine").mkdir(parents=True)
    (repository / "train.py").write_text(
        "import time, mine\nfrom trainmark import timed\nopen('out/last.txt', 'w').write('over')\n"
        "for _ in timed([open('data.txt').read().split()] * 999): time.sleep(mine.DELAY)\n"
    )
    git(repository, "init", "-q")
    for delay in (0.05, 0.01):
        (package / "__init__.py").write_text(f"DELAY = {delay}\n")
        git(repository, "add", "-A")
        git(repository, "commit", "-qm", f"Sleep for {delay}")
    (package / "__init__.py").write_text("raise SystemExit('the working tree')\n")
    (repository / "data.txt").write_text("three untracked words")
    (repository / "out").mkdir()
    (repository / "out/last.txt").write_text("kept")
    venv.create(own := tmp_path / "own", symlinks=True)
    next(own.glob("lib/*/site-packages")).joinpath("mine.pth").write_text(f"{package.parent}\n")
    before = git(repository, "status", "--porcelain"), sorted((repository / ".git").rglob("*"))

    arguments = ["python train.py", "--commits", "HEAD~1,HEAD", "--json", *QUICK[:3], "1"]
    ended = bench(repository, *arguments, PATH=f"{own}/bin:{os.environ['PATH']}")
    old, new = json.loads(ended.stdout)["commands"]
    assert [old["commit"], new["commit"]] == git(repository, "rev-parse", "HEAD~1", "HEAD").split()
    assert old["step_ms"] > 50 > new["step_ms"] > 10
    assert (new["samples_per_step"], ended.returncode) == (3, 3)
    assert (repository / "out/last.txt").read_text() == "kept"
    assert before == (
        git(repository, "status", "--porcelain"),
        sorted((repository / ".git").rglob("*")),
    )


def test_a_large_untracked_file_is_linked_and_a_submodule_is_at_its_own_commit(tmp_path):
    for name in ("inner", "outer"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "version").write_text("first")
        git(tmp_path / name, "init", "-q")
        git(tmp_path / name, "add", "-A")
        git(tmp_path / name, "commit", "-qm", "First")
    outer = tmp_path / "outer"
    git(outer, "-c", "protocol.file.allow=always", "submodule", "add", "-q", "../inner")
    git(outer, "commit", "-qm", "With a submodule")
    (outer / "inner/version").write_text("edited")
    with (outer / "large").open("wb") as file:
        file.truncate(2**27)
    brought = make_tree(outer, git(outer, "rev-parse", "HEAD"), tree := tmp_path / "tree")
    assert (brought, (tree / "large").readlink()) == ({Path("large")}, outer / "large")
    assert (tree / "inner/version").read_text() == "first"


@pytest.mark.slow
def test_a_faster_command_that_breaks_the_gradients_fails(tmp_path):
    (tmp_path / "train.py").write_text("""
import sys, time, torch
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1))
model[0].requires_grad_("--frozen" not in sys.argv)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
while True:
    time.sleep(0.01 if "--frozen" in sys.argv else 0.03)
    optimizer.zero_grad(); model(torch.rand(4, 8)).square().mean().backward(); optimizer.step()
""")
    ended = bench(tmp_path, "python train.py", "python train.py --frozen", *QUICK[:3], "1")
    assert ended.returncode == 1, ended.stderr
    assert "The gradients of `0` are missing." in ended.stdout
    assert ended.stdout.splitlines()[0].endswith("but it computes something else.")

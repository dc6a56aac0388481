"""Input far beyond real use is refused with one message, and without filling the memory."""

import json
import os
import resource
import struct
import subprocess
import sys
import tarfile

import pytest

MEMORY_CAP = 2**29
ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30)
)
MANY = list(range(1, 5999))


def refusal(folder, *arguments):
    done = subprocess.run(
        [sys.executable, "-m", "trainmark", *arguments],
        cwd=folder,
        capture_output=True,
        text=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # it reserves memory for each core
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP)),
    )
    assert done.returncode == 2, done.stderr
    [message] = done.stderr.splitlines()
    return message


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ALIAS_BOMB, "aliases expand to over the limit of 200,000 values"),
        ("a: &a [*a]", "contains itself"),
        ("a: " + "[" * 5000, "nested too deeply"),
        ("#" * 300_000, "over the limit of 256 KiB"),
        (
            f"studies: {{quick: {{grid: {{batch: {MANY}, jit: [on, off], loop: [fit, tuned]}}}}}}",
            "71,976 cells are over the limit of 50,000",
        ),
        ("studies: {quick: {repeats: 1e9}}", "runs are over the limit of 500,000"),
    ],
    ids=["aliases", "cycle", "depth", "size", "cells", "runs"],
)
def test_a_config_over_a_limit(tmp_path, content, message):
    (tmp_path / "big.yaml").write_text(content)
    assert message in refusal(tmp_path, "plan", "--configfile", "big.yaml")


@pytest.mark.parametrize("path", ["big.tar", "idx"])
def test_data_that_declares_too_much(tmp_path, path):
    member = tarfile.TarInfo("x.npy")
    member.size = 10**12
    (tmp_path / "big.tar").write_bytes(member.tobuf() + bytes(1024))
    (tmp_path / "idx").mkdir()
    for name, sizes in (("images-idx3", [2**32 - 1, 28, 28]), ("labels-idx1", [0])):
        header = struct.pack(f">HBB{len(sizes)}I", 0, 8, len(sizes), *sizes)
        (tmp_path / f"idx/train-{name}-ubyte").write_bytes(header)
    config = {"datasets": {"big": {"path": path}}, "studies": {"quick": {"dataset": "big"}}}
    (tmp_path / "big.yaml").write_text(json.dumps(config))
    assert "the limit is 256 GB" in refusal(tmp_path, "plan", "--configfile", "big.yaml")


def test_an_imported_file_over_the_limit(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as stream:
        stream.truncate(10**11)
    axes = ["--set", "network=mlp", "--set", "device=cpu", "--set", "batch=32"]
    assert "over 20 MB" in refusal(tmp_path, "import", "huge.csv", "--into", "study", *axes)

import json
from dataclasses import asdict, replace

import pytest
from hypothesis import given, settings
from support.strategies import specs

from trainmark.spec.errors import UserError
from trainmark.spec.run import RunSpec

MINE = "networks: {mine: {source: model.py:build}}\nstudies: {quick: {grid: {network: mine}}}"


def first_key(study):
    return study.specs[0].key


def test_known_runs_keep_their_hashes(resolve):
    """A change here makes every stored study measure again."""
    small = resolve("studies: {quick: {grid: {network: mlp, batch: 32}}}")
    assert first_key(small) == "mlp-cpu-b32-0fa49223e271"
    assert resolve(run="gpu-vs-tpu").specs[-1].key == "wrn-28-10-tpu-b2048-jit-9cf390abc9f4"
    assert first_key(resolve(run="lstm-kernels")) == "lstm-small-gpu-b64-cudnn-bcaf3c2a719a"


@pytest.mark.parametrize(
    "change",
    [
        "studies: {quick: {optimizer: {learning_rate: 0.1}}}",
        "studies: {quick: {epochs: 4}}",
        "studies: {quick: {seed: 1}}",
        "studies: {quick: {dataset: mnist}}",
        "devices: {cpu: {threads: 1}}",
    ],
)
def test_what_defines_a_run_changes_its_key(resolve, change):
    assert first_key(resolve(change)) != first_key(resolve())


@pytest.mark.parametrize(
    "change",
    [
        "studies: {quick: {repeats: 9, target_accuracy: 0.9, trace: true, labels: {cpu: EPYC}}}",
        "studies: {quick: {grid: {batch: [64, 128], precision: float32}}}",
        "devices: {cpu: {replicas: 1, price_per_hour: 2, slurm: {mem_mb: 9000}}}",
        "results: moved\nruntime: podman",
    ],
)
def test_nothing_else_changes_it(resolve, change):
    assert first_key(resolve(change)) == first_key(resolve())


@settings(derandomize=True, deadline=None)
@given(specs, specs)
def test_keys_are_equal_just_when_specs_differ_by_repeat_alone(one, other):
    assert (one.key == other.key) == (replace(one, repeat=0) == replace(other, repeat=0))
    assert replace(one, repeat=one.repeat + 1).key == one.key
    assert RunSpec.from_dict(json.loads(json.dumps(asdict(one)))) == one


def test_editing_a_network_or_a_file_that_it_imports_makes_a_new_run(resolve, tmp_path):
    model, blocks = tmp_path / "model.py", tmp_path / "blocks.py"
    model.write_text("import blocks\ndef build(shape, classes): ...\n")
    blocks.write_text("WIDTH = 1\n")
    first = first_key(resolve(MINE))
    model.write_bytes(model.read_bytes().replace(b"\n", b"\r\n"))
    assert first_key(resolve(MINE)) == first
    blocks.write_text("WIDTH = 2\n")
    assert first_key(resolve(MINE)) != first


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (None, "there is no file .*model.py"),
        ("x = 1\ndef build(:\n", "model.py, line 2: invalid syntax"),
        ("def biuld(): ...", "has no function 'build'. Did you mean 'biuld'"),
    ],
)
def test_a_network_that_cannot_load_is_named_before_any_job(resolve, tmp_path, code, message):
    if code:
        (tmp_path / "model.py").write_text(code)
    with pytest.raises(UserError, match=f"study 'quick', network 'mine', source: .*{message}"):
        resolve(MINE)

import os
import runpy
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.datafiles import arrays_in, assert_same, pictures, read

from trainmark.data import sources, synthetic
from trainmark.data.builtin import BUILTINS
from trainmark.data.datasets import data_folder, describe, prepare
from trainmark.paths import ASSETS
from trainmark.sections import Dataset
from trainmark.spec.errors import UserError
from trainmark.spec.files import file_digest

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
needs_debian = pytest.mark.skipif(not DEBIAN.is_dir(), reason="needs dataset-fashion-mnist")


def made(cache, **settings):
    return arrays_in(prepare("made", Dataset(synthetic=settings), cache))


def test_the_embedded_sample_is_small_balanced_and_as_described(tmp_path):
    spec = describe("fashion-mnist-sample", None, tmp_path)
    folder = prepare("fashion-mnist-sample", None, tmp_path)
    arrays = arrays_in(folder)
    assert folder == data_folder(tmp_path, spec.digest)
    assert arrays["x_train"].shape == (spec.train_samples, *spec.input_shape) == (3000, 28, 28, 1)
    assert np.bincount(arrays["y_train"]).tolist() == [300] * 10
    assert np.bincount(arrays["y_test"]).tolist() == [100] * 10
    assert BUILTINS["fashion-mnist-sample"].embedded.stat().st_size < 2_500_000


@needs_debian
def test_the_script_cuts_the_embedded_sample():
    cut = runpy.run_path(str(ASSETS / "resources" / "cut_sample.py"))["cut"]
    assert_same(np.load(BUILTINS["fashion-mnist-sample"].embedded), cut(DEBIAN))


@needs_debian
def test_debians_recompressed_copy_is_the_built_in_fashion_mnist(tmp_path):
    local = describe("fashion-mnist", Dataset(path=str(DEBIAN)), tmp_path)
    assert local == describe("fashion-mnist", None, tmp_path)


def test_an_archive_with_a_known_hash_has_the_built_in_identity(tmp_path, monkeypatch):
    np.savez(tmp_path / "known.npz", **pictures())
    np.savez(tmp_path / "other.npz", **pictures(train=30))
    mnist = replace(BUILTINS["mnist"], archives=(file_digest(tmp_path / "known.npz"),))
    monkeypatch.setitem(BUILTINS, "mnist", mnist)
    assert read(tmp_path / "known.npz", "mnist")[0].digest == mnist.spec.digest
    assert read(tmp_path / "other.npz", "mnist")[0].digest != mnist.spec.digest


def test_describing_needs_no_numpy_unless_files_have_changed(tmp_path):
    np.savez(tmp_path / "mine.npz", **pictures())
    describe("mine", Dataset(path=str(tmp_path / "mine.npz")), tmp_path)
    script = (
        "from trainmark.data.datasets import *; import sys; here = Path();"
        "[describe(name, None, here) for name in BUILTIN];"
        "describe('made', Dataset(synthetic={'shape': 3}), here);"
        "describe('mine', Dataset(path='mine.npz'), here);"
        "print(sorted({'numpy', 'pooch', 'PIL'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"[]\n"


def test_identity_follows_the_content_not_the_file(tmp_path):
    path, arrays = tmp_path / "a.npz", pictures()
    np.savez(path, **arrays)
    first, _ = read(path)
    path.touch()
    np.savez_compressed(tmp_path / "moved.npz", **arrays)
    assert read(path)[0] == read(tmp_path / "moved.npz")[0] == first

    before = path.stat()
    arrays["x_test"][-1, -1, -1] ^= 1
    np.savez(path, **arrays)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read(path)[0].digest != first.digest


def test_unchanged_files_are_decoded_once_and_a_deleted_cache_is_rebuilt(tmp_path, monkeypatch):
    calls, convert = [], sources.convert
    monkeypatch.setattr(sources, "convert", lambda *args: calls.append(1) or convert(*args))
    path = tmp_path / "a.npz"
    np.savez(path, **pictures())
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(read, [path] * 3))
    assert len(calls) == 1
    shutil.rmtree(tmp_path / ".cache" / "data")
    assert_same(read(path)[1], pictures())
    next((tmp_path / ".cache" / "identities").iterdir()).write_text("{")
    assert_same(read(path)[1], pictures())


def test_synthetic_values_keep_to_their_type_and_range(tmp_path):
    floats = made(tmp_path, shape=[20, 30], classes=2, test_samples=8)
    assert (floats["x_train"].dtype, floats["x_test"].shape) == (np.float32, (8, 20, 30))
    assert 0.01 <= floats["x_train"].min() < 0.011
    assert (floats["x_train"] == 1).mean() == pytest.approx(0.01, rel=0.1)
    assert not np.array_equal(floats["x_train"][:8], floats["x_test"])
    assert set(floats["y_train"]) == {0, 1}
    pixels = made(tmp_path, shape=[4, 4, 3], dtype="uint8")
    assert np.array_equal(np.unique(pixels["x_train"]), np.arange(256))
    assert pixels["x_test"].shape == (0, 4, 4, 3)
    tokens = made(tmp_path, shape=9, dtype="int32", vocabulary=7)["x_train"]
    assert (tokens.dtype, set(tokens.ravel())) == (np.int32, set(range(7)))


def test_synthetic_values_and_digests_never_change(tmp_path):
    settings = {"shape": 3, "dtype": "int32", "train_samples": 2}
    arrays = made(tmp_path, **settings)
    assert (arrays["x_train"].tolist(), arrays["y_train"].tolist()) == (
        [[850, 636, 511], [269, 307, 40]],
        [8, 4],
    )
    assert describe("any", Dataset(synthetic=settings), tmp_path).digest.startswith("09f947b6ba96")
    assert made(tmp_path, **settings, seed=1)["x_train"].tolist() != arrays["x_train"].tolist()


def test_synthetic_data_is_written_in_pieces_that_leave_no_trace(tmp_path, monkeypatch):
    whole = made(tmp_path / "whole", shape=1001)
    monkeypatch.setattr(synthetic, "PIECE_VALUES", 4096)
    tracemalloc.start()
    folder = prepare("made", Dataset(synthetic={"shape": 1001}), tmp_path / "pieces")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_same(arrays_in(folder), whole)
    assert peak < whole["x_train"].nbytes / 4


def test_absurd_sizes_misplaced_keys_and_unknown_names_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"datasets\.big: .* the limit is 256 GB"):
        describe("big", Dataset(synthetic={"shape": [10**6, 10**6]}), tmp_path)
    with pytest.raises(UserError, match="classes applies only to a path"):
        describe("made", Dataset(synthetic={"shape": 1}, classes=3), tmp_path)
    with pytest.raises(UserError, match="Did you mean 'cifar-10'"):
        describe("cifar10", None, tmp_path)

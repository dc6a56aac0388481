"""Small data files in the layouts that trainmark reads."""

import pickle
import struct
from pathlib import Path

import numpy as np
import pytest

from trainmark.data.datasets import describe, prepare
from trainmark.sections import Dataset
from trainmark.spec.errors import UserError

NAMES = ("x_train", "y_train", "x_test", "y_test")


def pictures(shape=(6, 5, 1), train=20, test=10) -> dict[str, np.ndarray]:
    """As they should be once prepared."""
    random = np.random.default_rng(0)
    arrays = {}
    for split, count in (("train", train), ("test", test)):
        arrays[f"x_{split}"] = random.integers(0, 256, (count, *shape), np.uint8)
        arrays[f"y_{split}"] = (np.arange(count) % 10).astype(np.int32)
    return arrays


def idx_bytes(array: np.ndarray) -> bytes:
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def idx_files(arrays) -> dict[str, bytes]:
    files = {}
    for split, prefix in (("train", "train"), ("test", "t10k")):
        files[f"{prefix}-images-idx3-ubyte"] = idx_bytes(arrays[f"x_{split}"][..., 0])
        files[f"{prefix}-labels-idx1-ubyte"] = idx_bytes(arrays[f"y_{split}"])
    return files


def _python2_text(content: bytes) -> bytes:
    return pickle.BINSTRING + struct.pack("<i", len(content)) + content


def python2_batch(planes: np.ndarray, labels: np.ndarray) -> bytes:
    """Opcode by opcode as Python 2 wrote CIFAR-10, which Python 3's pickle cannot do."""
    text = _python2_text
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01"
        + struct.pack("<cHcH", b"M", len(planes), b"M", 3072)
        + b"\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        + b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89"
        + text(planes.tobytes())
        + b"tb"
    )
    numbers = b"](" + b"".join(b"K" + bytes([label]) for label in labels) + b"e"
    return b"\x80\x02}(" + text(b"data") + array + text(b"labels") + numbers + b"u."


def cifar_files(arrays, *, binary: bool) -> dict[str, bytes]:
    parts = zip(np.split(arrays["x_train"], 5), np.split(arrays["y_train"], 5), strict=True)
    batches = {f"data_batch_{number}": part for number, part in enumerate(parts, 1)}
    batches["test_batch"] = (arrays["x_test"], arrays["y_test"])
    files = {}
    for name, (images, labels) in batches.items():
        planes = images.transpose(0, 3, 1, 2).reshape(len(images), -1)
        if binary:
            rows = np.column_stack([labels.astype(np.uint8), planes])
            files[f"cifar-10-batches-bin/{name}.bin"] = rows.tobytes()
        else:
            files[f"cifar-10-batches-py/{name}"] = python2_batch(planes, labels)
    return files


def write_files(folder: Path, files: dict[str, bytes]) -> Path:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def arrays_in(folder: Path) -> dict[str, np.ndarray]:
    return {name: np.load(folder / f"{name}.npy") for name in NAMES}


def read(path: Path, name="mine", **keys):
    """The outline and the prepared arrays, with the cache beside `path`."""
    entry, cache = Dataset(path=str(path), **keys), path.parent / ".cache"
    return describe(name, entry, cache), arrays_in(prepare(name, entry, cache))


def refusal(path: Path, name="mine", **keys) -> str:
    with pytest.raises(UserError) as caught:
        read(path, name, **keys)
    message = str(caught.value)
    assert message.startswith(f"datasets.{name} ({path}): ")
    assert not list((path.parent / ".cache").glob("data/*"))
    return message


def assert_same(found, expected) -> None:
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, err_msg=name, strict=True)

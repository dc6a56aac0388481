import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from trainmark.data.datasets import describe, prepare
from trainmark.sections import Dataset
from trainmark.spec.errors import UserError


def pictures(root, counts):
    for folder, count in counts.items():
        (root / folder).mkdir(parents=True)
        for number in range(count):
            Image.new("L", (4, 4), number).save(root / folder / f"{number}.png")
    return describe("mine", Dataset(path=str(root)), root.parent / "cache")


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train/{}", "val/{}"),
        ("data/Training/{}", "data/eval/{}"),
        ("training_set/{}", "test_set/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("train/train/{}", "test/test/{}"),
        ("train2017/{}", "val2017/{}"),
        ("{}/train", "{}/val"),
    ],
)
def test_split_folders_are_splits_and_not_classes(tmp_path, train, test):
    counts = {place.format(c): n for place, n in ((train, 3), (test, 1)) for c in "abc"}
    found = pictures(tmp_path / "data", counts)
    assert (found.classes, found.train_samples, found.test_samples) == (3, 9, 3)


def test_a_class_may_be_called_train(tmp_path):
    assert pictures(tmp_path / "data", {"train": 5, "car": 5, "toy_train": 5}).classes == 3


@pytest.mark.parametrize(
    ("counts", "cause"),
    [
        ({"train": 3, "val": 3}, "in no class's folder"),
        ({"val/a": 3, "test/a": 3}, "none for train"),
    ],
)
def test_splits_that_cannot_be_used_are_refused(tmp_path, counts, cause):
    with pytest.raises(UserError, match=cause):
        pictures(tmp_path / "data", counts)


@pytest.mark.parametrize(
    ("tests", "used", "named"),
    [({"test/a": 2, "test/b": 2}, 4, "the val"), ({"test": 5}, 2, "the unlabelled test")],
)
def test_a_third_split_is_named_as_left_out(tmp_path, tests, used, named):
    found = pictures(
        tmp_path / "data", {"train/a": 3, "train/b": 3, "val/a": 1, "val/b": 1} | tests
    )
    assert (found.test_samples, found.left_out) == (used, (f"{named} images",))


@pytest.mark.parametrize("extra", ["attention_mask", "sample_weight", "token_type_ids"])
@pytest.mark.parametrize("packed", [True, False])
def test_an_array_that_no_network_gets_is_named_and_is_no_part_of_the_identity(
    tmp_path, extra, packed
):
    def described(name, **arrays):
        (tmp_path / name).mkdir()
        if packed:
            np.savez(tmp_path / name / "all.npz", **arrays)
        for key, array in {} if packed else arrays.items():
            np.save(tmp_path / name / key, array)
        return describe("mine", Dataset(path=str(tmp_path / name)), tmp_path / "cache")

    arrays = {"x": np.arange(40).reshape(10, 4), "y": np.arange(10) % 2}
    plain, more = described("plain", **arrays), described("more", **arrays, **{extra: np.ones(10)})
    assert (plain.left_out, more.left_out, more.digest) == ((), (extra,), plain.digest)


def deep_png(path, values):
    """Pillow cannot write 16-bit colour."""

    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


@pytest.mark.parametrize("top", [255, 4095, 65535])
@pytest.mark.parametrize("kind", ["png", "tiff", "colour"])
def test_16_bit_images_keep_every_shade(tmp_path, kind, top):
    values = np.linspace(0, top, 48).astype(np.uint16).reshape(4, 4, 3)
    values = values if kind == "colour" else values[..., 2:]
    for name in "ab":
        (folder := tmp_path / "data" / name).mkdir(parents=True)
        if kind == "colour":
            deep_png(folder / "0.png", values)
        else:
            Image.fromarray(values[..., 0]).save(folder / f"0.{kind}")
    entry = Dataset(path=str(tmp_path / "data"), test_fraction=0)
    x = np.load(prepare("mine", entry, tmp_path / "cache") / "x_train.npy")
    assert x.dtype == np.float32
    assert (np.round(x[0] * 65535) == values).all()

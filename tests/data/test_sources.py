"""Each layout gives the same arrays, and each kind of damage is named."""

import bz2
import gzip
import io
import shutil
import struct
import tarfile
import tempfile
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support.datafiles import (
    assert_same,
    cifar_files,
    idx_bytes,
    idx_files,
    pictures,
    python2_batch,
    read,
    refusal,
    write_files,
)

from trainmark.data import limits
from trainmark.data.arrays import read_cifar
from trainmark.data.listing import list_source
from trainmark.spec.errors import UserError

GREY, COLOUR = pictures(), pictures((32, 32, 3))
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)


def gzipped(files):
    return {f"{name}.gz": gzip.compress(content, mtime=0) for name, content in files.items()}


def npy_bytes(array) -> bytes:
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def zip_bytes(files, compression=zipfile.ZIP_DEFLATED) -> bytes:
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as bundle:
        for name, content in files.items():
            bundle.writestr(zipfile.ZipInfo(name), content, compression)
    return stream.getvalue()


def tar_bytes(files, **fields) -> bytes:
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as bundle:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            for field, value in fields.items():
                setattr(member, field, value)
            bundle.addfile(member, io.BytesIO(content))
    return stream.getvalue()


IDX = idx_files(GREY)
NPY = {f"{name}.npy": npy_bytes(array) for name, array in GREY.items()}
GREY_LAYOUTS = {
    "idx": IDX,
    "idx gzipped": gzipped(IDX),
    "idx beside its gzipped copy": {f"raw/{n}": c for n, c in (IDX | gzipped(IDX)).items()},
    "idx unpacked by a browser": {f"{name}.gz": content for name, content in IDX.items()},
    "idx with a dot": {name.replace("-idx", ".idx"): content for name, content in IDX.items()},
    "npy": NPY | {"._x_train.npy": b"resource fork", "notes.txt": b""},
    "npy by other names": dict(
        zip(
            ["trainX.npy", "train/labels.npy", "X_val.npy", "val-targets.NPY"],
            NPY.values(),
            strict=True,
        )
    ),
    "npy with a validation split too": NPY | {"x_val.npy": b"", "y_val.npy": b""},
    "npz in a folder": {"mnist.npz": zip_bytes(NPY), "preview.png": b""},
    "an npz a split": {
        f"{split}.npz": zip_bytes({f"{role}.npy": NPY[f"{role}_{split}.npy"] for role in "xy"})
        for split in ("train", "test")
    },
    "zip of idx": {"all.zip": zip_bytes(gzipped(IDX))},
}


@pytest.mark.parametrize("layout", GREY_LAYOUTS)
def test_every_layout_of_the_same_images_gives_the_same_arrays(tmp_path, layout):
    spec, arrays = read(write_files(tmp_path / "my data", GREY_LAYOUTS[layout]))
    assert_same(arrays, GREY)
    assert (spec.input_shape, spec.classes, spec.train_samples) == ((6, 5, 1), 10, 20)
    assert spec == read(write_files(tmp_path / "clean", NPY))[0]


def test_one_array_file_stands_for_those_beside_it(tmp_path):
    assert_same(read(write_files(tmp_path, NPY) / "x_train.npy")[1], GREY)


@pytest.mark.parametrize("binary", [False, True])
def test_cifar_is_read_from_its_archive_or_unpacked(tmp_path, binary):
    files = cifar_files(COLOUR, binary=binary)
    (tmp_path / "cifar.tar.gz").write_bytes(gzip.compress(tar_bytes(files)))
    assert_same(read(tmp_path / "cifar.tar.gz", "cifar-10")[1], COLOUR)
    assert_same(read(write_files(tmp_path / "unpacked", files), "cifar-10")[1], COLOUR)


def test_reading_cifar_holds_no_second_copy_of_it(tmp_path):
    files = cifar_files(pictures((32, 32, 3), train=1000), binary=True)
    listing = list_source(write_files(tmp_path, files))
    tracemalloc.start()
    arrays = read_cifar(listing)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.6 * arrays["x_train"].nbytes


IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
BINARY, PYTHON = (cifar_files(COLOUR, binary=binary) for binary in (True, False))
FIRST_BINARY, FIRST_PYTHON = next(iter(BINARY)), next(iter(PYTHON))
HUGE_NPY = NPY["x_train.npy"].replace(
    b"(20, 6, 5, 1), }" + b" " * 12, b"(20000000000000, 6, 5, 1), }"
)
DAMAGE = {
    f"{IMAGES} is cut short: its header declares 600 bytes of data, and it holds 590": (
        IDX | {IMAGES: IDX[IMAGES][:-10]}
    ),
    f"{IMAGES} holds more than": IDX | {IMAGES: IDX[IMAGES] + b"\0"},
    f"{IMAGES} is damaged or cut short": IDX | {IMAGES: gzip.compress(IDX[IMAGES])[:-20]},
    f"{IMAGES} is not an IDX file": IDX | {IMAGES: b"<html>Not found</html>"},
    f"{IMAGES} declares 3,367 GB, and the limit is 256 GB": (
        IDX | {IMAGES: struct.pack(">4I", 0x803, 2**32 - 1, 28, 28)}
    ),
    "x_train has 20 samples but y_train has 19 labels": (
        IDX | {LABELS: idx_bytes(GREY["y_train"][:19])}
    ),
    "no array of train labels": {IMAGES: IDX[IMAGES]},
    "x_train.npy is damaged or cut short": NPY | {"x_train.npy": NPY["x_train.npy"][:-1]},
    "x_train.npy holds more than": NPY | {"x_train.npy": NPY["x_train.npy"] * 2},
    "x_train.npy holds complex128 values": NPY | {"x_train.npy": npy_bytes(np.array([1j]))},
    "greater than file size": NPY | {"x_train.npy": HUGE_NPY},
    "x_train.npy is damaged": NPY | {"x_train.npy": b""},
    "Python objects in dtype": NPY | {"x_train.npy": npy_bytes(np.array([[1], {}], "O"))},
    "both images.npy and x_train.npy could be x_train": NPY | {"images.npy": b""},
    "it holds arr_0.npy, in no known layout": {"a.npz": zip_bytes({"arr_0.npy": b""})},
    "data_batch_1.bin: it is cut short": BINARY | {FIRST_BINARY: BINARY[FIRST_BINARY][:-1]},
    "data_batch_1: it is damaged or cut short": PYTHON | {FIRST_PYTHON: PYTHON[FIRST_PYTHON][:999]},
    "data_batch_1: it has 2 images but 1 labels": (
        PYTHON | {FIRST_PYTHON: python2_batch(np.zeros((2, 3072), np.uint8), [1])}
    ),
    "data_batch_1: it asks for builtins.print": PYTHON | {FIRST_PYTHON: b"cbuiltins\nprint\n(tR."},
    "test_batch is missing": dict(list(BINARY.items())[:-1]),
    "cut short (File is not a zip file)": {"a.npz": zip_bytes(NPY)[:-30]},
    "cut short (Compressed file ended": {"a.tar.gz": gzip.compress(tar_bytes(BINARY))[:-4]},
    "cut short (it has no end mark)": {"a.tar": tar_bytes(NPY)[:1536]},
    "cut short (Invalid data stream)": {
        "a.tar.bz2": bz2.compress(tar_bytes({"x.npy": bytes(10**5)}))[:-2] + b"??"
    },
    "it is a web page": {"a.tar.gz": b"<!DOCTYPE html>"},
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(tmp_path, cause):
    assert cause in refusal(write_files(tmp_path / "data", DAMAGE[cause]))


def test_an_npy_file_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 599)
    assert "x_train.npy declares" in refusal(write_files(tmp_path, NPY))


def test_a_missing_path_is_named(tmp_path):
    assert "no such file or folder" in refusal(tmp_path / "absent")


@pytest.mark.parametrize("pack", [zip_bytes, tar_bytes])
@pytest.mark.parametrize("member", ["../../../escaped", "..\\..\\..\\escaped", "{}/escaped"])
def test_an_archive_writes_nothing_outside_its_folder(tmp_path, pack, member):
    (tmp_path / "a.zip").write_bytes(pack(NPY | {member.format(tmp_path): b"x"}))
    assert "lies outside" in refusal(tmp_path / "a.zip")
    assert not list(tmp_path.rglob("*escaped"))


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_links_in_an_archive_are_refused(tmp_path, kind):
    (tmp_path / "a.tar").write_bytes(tar_bytes({"x.npy": b""}, type=kind, linkname=str(tmp_path)))
    assert "is a link or a device" in refusal(tmp_path / "a.tar")


def test_an_archive_is_refused_for_the_size_that_it_declares(tmp_path):
    member = tarfile.TarInfo("x.npy")
    member.size = 10**12
    (tmp_path / "a.tar").write_bytes(member.tobuf() + bytes(1024))
    assert "declares 1,000 GB, and the limit is 256 GB" in refusal(tmp_path / "a.tar")
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as bundle:
        bundle.writestr("x.npy", b"")
        bundle.getinfo("x.npy").file_size = 10**12
    assert "declares 1,000 GB, and the limit is 256 GB" in refusal(tmp_path / "a.npz")


def test_too_many_files_or_too_little_room_is_refused(tmp_path, monkeypatch):
    path = write_files(tmp_path, {"a.npz": zip_bytes(NPY)}) / "a.npz"
    full = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    assert "Free some space" in refusal(path)
    monkeypatch.setattr(limits, "MAX_FILES", 3)
    assert "has over 3 files" in refusal(path)


@seeded
@given(
    x=hnp.arrays(
        st.sampled_from(["<f4", ">f4", "<f8", "<f2", ">i2", "<i8", "u1"]),
        hnp.array_shapes(min_dims=1, max_dims=3, max_side=3).map(lambda shape: (4, *shape)),
        elements=st.integers(0, 255),
    ),
    order=st.sampled_from("CF"),
    save=st.sampled_from([np.savez, np.savez_compressed]),
)
def test_values_survive_any_type_byte_order_and_memory_order(x, order, save):
    with tempfile.TemporaryDirectory() as folder:
        x, y = np.asarray(x, order=order), [0, 1, 1, 0]
        save(Path(folder) / "a.npz", x_train=x, y_train=y, x_test=x[:1], y_test=y[:1])
        spec, arrays = read(Path(folder) / "a.npz")
    assert arrays["x_train"].flags.c_contiguous
    assert arrays["x_train"].shape == (4, *spec.input_shape)
    assert arrays["x_train"].dtype in (np.uint8, np.int32, np.float32)
    assert arrays["x_train"].ravel().tolist() == x.ravel().tolist()


CHECKSUMMED = [
    gzipped(IDX),
    {"a.npz": zip_bytes(NPY)},
    {"a.tar.gz": gzip.compress(tar_bytes(IDX), mtime=0)},
]


@settings(seeded, max_examples=150)
@given(data=st.data(), files=st.sampled_from([IDX, NPY, *CHECKSUMMED]), cut=st.booleans())
def test_a_cut_or_changed_file_is_refused_or_harmless(data, files, cut):
    name = data.draw(st.sampled_from(sorted(files)))
    content = bytearray(files[name])
    place = data.draw(st.integers(0, len(content) - 1))
    content[place] ^= data.draw(st.integers(1, 255))
    with tempfile.TemporaryDirectory() as folder:
        damaged = files | {name: content[:place] if cut else content}
        try:
            _, arrays = read(write_files(Path(folder) / "data", damaged))
        except UserError:
            return
    assert not cut
    if files in CHECKSUMMED:
        assert_same(arrays, GREY)

"""Readers of arrays: .npy, the IDX format of MNIST, and CIFAR-10's batches."""

import gzip
import math
import struct
import tempfile
from pathlib import Path, PurePath
from tokenize import TokenError

import numpy as np

from trainmark.data.archives import DAMAGED
from trainmark.data.limits import check_size
from trainmark.data.listing import Listing, array_named, is_array_file
from trainmark.data.store import Array
from trainmark.parsing.pickles import load_plain
from trainmark.spec.errors import UserError

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_BATCHES = {"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]}
_PIXELS = 3 * 32 * 32
_MAX_BATCH_BYTES = 10**9  # a real one has 31 MB


def read_array_files(
    listing: Listing, scratch: Path, left_out: list[str] | None = None
) -> dict[str, Array] | None:
    chosen: dict[str, PurePath] = {}
    for file in filter(is_array_file, listing.files):
        if name := array_named(file):
            first = chosen.setdefault(name, file)
            if _plain_name(first) != _plain_name(file):
                raise UserError(f"both {first} and {file} could be {name}. Keep one of them.")
    if "x_test" in chosen or "y_test" in chosen:
        chosen = {name: file for name, file in chosen.items() if not name.endswith("_val")}
    if chosen and left_out is not None:
        used = set(map(_plain_name, chosen.values()))
        others = (file for file in listing.files if is_array_file(file))
        left_out += dict.fromkeys(file.stem for file in others if _plain_name(file) not in used)
    paths = {name.replace("_val", "_test"): listing.root / file for name, file in chosen.items()}
    return {
        name: read_npy(path) if path.suffix.lower() == ".npy" else read_idx(path, scratch)
        for name, path in paths.items()
    } or None


def _plain_name(file: PurePath) -> str:
    """IDX files often lie beside their own gzipped or renamed copies."""
    if file.suffix.lower() == ".npy":
        return str(file)
    return str(file.parent / file.name.removesuffix(".gz").replace(".", "-"))


def read_npy(path: Path) -> Array:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (ValueError, TypeError, SyntaxError, OverflowError, MemoryError, TokenError) as error:
        raise UserError(
            f"{path.name} is damaged or cut short, or is not a plain NumPy array ({error}). "
            "Save it again, with rows padded to one length."
        ) from error
    if array.dtype.kind not in "biufUS" or not array.itemsize:
        raise UserError(f"{path.name} holds {array.dtype} values. Save numbers, or str for labels.")
    size = _declared_size(path, array.shape, array.itemsize)
    _check_length(path, size, path.stat().st_size - array.offset)
    return array


def read_idx(path: Path, scratch: Path) -> Array:
    # Browsers unpack a download and keep its name, so the name does not tell.
    with path.open("rb") as raw:
        packed = raw.read(2) == b"\x1f\x8b"
    try:
        with gzip.open(path) if packed else path.open("rb") as stream:
            zero, code, rank = struct.unpack(">HBB", stream.read(4))
            if zero or code not in _IDX_TYPES or not 1 <= rank <= 8:
                raise UserError(f"{path.name} is not an IDX file. Download it again.")
            shape = struct.unpack(f">{rank}I", stream.read(4 * rank))
            dtype = np.dtype(_IDX_TYPES[code])
            size = _declared_size(path, shape, dtype.itemsize)
            with tempfile.TemporaryFile(dir=scratch) as copy:
                while copy.tell() <= size and (piece := stream.read(1 << 20)):
                    copy.write(piece)
                _check_length(path, size, copy.tell())
                copy.flush()
                return np.memmap(copy, dtype, "r", shape=shape) if size else np.empty(shape, dtype)
    except (*DAMAGED, struct.error) as error:
        raise UserError(f"{path.name} is damaged or cut short. Copy it again.") from error


def _declared_size(path: Path, shape: tuple[int, ...], value_bytes: int) -> int:
    check_size(path.name, math.prod(filter(None, shape)) * value_bytes)
    return math.prod(shape) * value_bytes


def _check_length(path: Path, declared: int, found: int) -> None:
    if found < declared:
        raise UserError(
            f"{path.name} is cut short: its header declares {declared:,} bytes of data, and it "
            f"holds {found:,}. Copy it again."
        )
    if found > declared:
        raise UserError(
            f"{path.name} holds more than the {declared:,} bytes of data that its header "
            "declares. Save one array a file."
        )


def read_cifar(listing: Listing) -> dict[str, Array] | None:
    wanted = _BATCHES["train"] + _BATCHES["test"]
    paths = {file.name.removesuffix(".bin"): listing.root / file for file in listing.files}
    missing = [name for name in wanted if name not in paths]
    if missing == wanted:
        return None
    if missing:
        raise UserError(f"CIFAR-10's {', '.join(missing)} is missing. Unpack its archive again.")
    arrays = {}
    for split, names in _BATCHES.items():
        pixels, labels = bytearray(), []  # it grows in place, where joining would copy the whole
        for planes, numbers in map(_read_batch, (paths[name] for name in names)):
            pixels += planes.tobytes()
            labels.append(numbers)
        images = np.frombuffer(pixels, np.uint8).reshape(-1, 3, 32, 32)
        arrays[f"x_{split}"] = images.transpose(0, 2, 3, 1)
        arrays[f"y_{split}"] = np.concatenate(labels)
    return arrays


def _read_batch(path: Path) -> tuple[Array, Array]:
    try:
        if path.stat().st_size > _MAX_BATCH_BYTES:
            raise UserError("it is over 1 GB, the limit for a batch. Unpack the archive again.")
        return (_binary_batch if path.suffix == ".bin" else _python_batch)(path.read_bytes())
    except UserError as error:
        raise UserError(f"{path.name}: {error}") from error


def _binary_batch(content: bytes) -> tuple[Array, Array]:
    if not content or len(content) % (1 + _PIXELS):
        raise UserError(
            f"it is cut short: {len(content):,} bytes are not a whole number of images. "
            "Unpack the archive again."
        )
    rows = np.frombuffer(content, np.uint8).reshape(-1, 1 + _PIXELS)
    return rows[:, 1:], rows[:, 0].copy()


def _python_batch(content: bytes) -> tuple[Array, Array]:
    batch = load_plain(content)
    if not isinstance(batch, dict):
        batch = {}
    planes, labels = (batch.get(key, batch.get(key.encode())) for key in ("data", "labels"))
    if isinstance(labels, np.ndarray):
        labels = labels.tolist()
    if not (
        isinstance(planes, np.ndarray)
        and (planes.dtype, planes.shape[1:]) == (np.uint8, (_PIXELS,))
        and isinstance(labels, list)
        and all(isinstance(label, int) and abs(label) < 2**31 for label in labels)
    ):
        raise UserError("it does not hold CIFAR-10's `data` and `labels`. Download it again.")
    if len(planes) != len(labels):
        raise UserError(
            f"it has {len(planes):,} images but {len(labels):,} labels. Download it again."
        )
    return np.asarray(planes), np.array(labels, np.int32)

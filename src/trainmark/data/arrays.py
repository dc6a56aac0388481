"""Readers of one array a file: .npy, and the IDX format of MNIST. Neither fills the memory."""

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
from trainmark.spec.errors import UserError

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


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

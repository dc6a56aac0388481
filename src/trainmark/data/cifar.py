"""CIFAR-10's batches, in its Python and its binary layout."""

from pathlib import Path

import numpy as np

from trainmark.data.listing import Listing
from trainmark.data.pickles import load_plain
from trainmark.data.store import Array
from trainmark.spec.errors import UserError

_BATCHES = {"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]}
_PIXELS = 3 * 32 * 32
_MAX_BATCH_BYTES = 10**9  # a real one has 31 MB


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

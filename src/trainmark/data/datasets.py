"""What the rest of trainmark asks of a dataset: its outline, and a folder of checked arrays.

Planning calls `describe` on every start, so NumPy and pooch are imported only to read data.
"""

import hashlib
import json
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from trainmark.data.builtin import BUILTINS, Builtin
from trainmark.data.limits import check_size
from trainmark.data.listing import Listing, list_source
from trainmark.machine.environments import make_importable
from trainmark.sections import Dataset, Synthetic
from trainmark.spec.errors import UserError, suggestion
from trainmark.spec.files import write_atomically
from trainmark.spec.run import DataSpec

BUILTIN = tuple(BUILTINS)
_ARRAYS = ("x_train", "y_train", "x_test", "y_test")
_READERS = 4  # goes up when the same files are read otherwise, so that they are read again


def describe(name: str, entry: Dataset | None, cache: Path) -> DataSpec:
    """Never downloads. A user's files are read and checked only when they have changed."""
    if entry is None:
        if name not in BUILTINS:
            raise UserError(f"unknown dataset '{name}'. {suggestion(name, BUILTIN)}")
        return BUILTINS[name].spec
    with _naming(name, entry.path):
        if entry.synthetic:
            if unused := sorted(entry.model_dump(exclude={"synthetic"}, exclude_defaults=True)):
                raise UserError(
                    f"{unused[0]} applies only to a path. Under `synthetic`, set shape, classes, "
                    "test_samples and seed instead."
                )
            return _synthetic_spec(name, entry.synthetic)
        return _local_spec(name, entry, cache, stored=False)


def data_folder(cache: Path, digest: str) -> Path:
    return cache / "data" / digest


def prepare(name: str, entry: Dataset | None, cache: Path) -> Path:
    """The folder of x_train.npy, y_train.npy, x_test.npy and y_test.npy, made if need be."""
    folder = data_folder(cache, describe(name, entry, cache).digest)
    if is_prepared(folder):
        return folder
    if entry and entry.path is not None:
        with _naming(name, entry.path):
            return data_folder(cache, _local_spec(name, entry, cache, stored=True).digest)
    from trainmark.data.store import write_arrays
    from trainmark.data.synthetic import synthetic_arrays

    with _naming(name, None), _scratch(cache) as scratch:
        if not is_prepared(folder):  # unless another process made it while this one waited
            if entry and entry.synthetic:
                write_arrays(scratch / "arrays", synthetic_arrays(entry.synthetic))
            else:
                _write_builtin(BUILTINS[name], cache, scratch)
            _publish(scratch / "arrays", folder)
    return folder


def _write_builtin(builtin: Builtin, cache: Path, scratch: Path) -> None:
    from trainmark.data.sources import convert

    source = builtin.embedded or cache / "downloads" / builtin.spec.name
    if builtin.downloads:
        from trainmark.data.download import download

        download(builtin, source)
    files = [Path(wanted.file) for wanted in builtin.downloads]
    listing = Listing(source, tuple(files)) if files else list_source(source)
    entry = Dataset(path=str(source))
    if convert(builtin.spec.name, entry, listing, scratch, scratch / "arrays") != builtin.spec:
        raise UserError(f"{source} does not hold the data that it should. Install trainmark again.")


def _synthetic_spec(name: str, settings: Synthetic) -> DataSpec:
    shape, samples = tuple(settings.shape), (settings.train_samples, settings.test_samples)
    values = sum(samples) * math.prod(shape)
    check_size("synthetic", values if settings.dtype == "uint8" else 4 * values)
    if len(shape) > 8 or max(settings.classes, settings.vocabulary) >= 2**31:
        raise UserError("synthetic data has at most 8 dimensions and 2**31 classes or tokens.")
    vocabulary = settings.vocabulary if settings.dtype == "int32" else None
    defining = [shape, settings.dtype, settings.classes, *samples, settings.seed, vocabulary]
    return DataSpec(name, _digest("synthetic", *defining), shape, settings.classes, *samples)


def _local_spec(name: str, entry: Dataset, cache: Path, *, stored: bool) -> DataSpec:
    """With `stored`, the arrays are in the cache afterwards, even if they had been deleted."""
    listing = list_source(Path(entry.path or "").expanduser())
    memo = cache / "identities" / f"{_stamp(name, entry, listing)}.json"

    def remembered() -> DataSpec | None:
        try:
            spec = msgspec.json.decode(memo.read_bytes(), type=DataSpec)
        except (OSError, ValueError, msgspec.DecodeError):
            return None
        return None if stored and not is_prepared(data_folder(cache, spec.digest)) else spec

    if spec := remembered():
        return spec
    from trainmark.data.sources import convert

    if entry.tokenizer not in (None, "bytes"):
        make_importable("transformers", "transformers", cache)
    with _scratch(cache) as scratch:
        if not (spec := remembered()):
            # Its digest needs all of it decoded, so the arrays are kept rather than decoded twice.
            spec = convert(name, entry, listing, scratch, scratch / "arrays")
            _publish(scratch / "arrays", data_folder(cache, spec.digest))
            write_atomically(memo, msgspec.json.encode(spec).decode())
    return spec


def _stamp(name: str, entry: Dataset, listing: Listing) -> str:
    """Changes when any file may have. The change time tells even where `cp -p` kept the other."""
    tokenizer = Path(entry.tokenizer).expanduser().absolute().glob("*") if entry.tokenizer else ()
    states = (
        (str(file), (listing.root / file).stat()) for file in (*listing.files, *sorted(tokenizer))
    )
    files = [(file, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for file, state in states]
    settings = entry.model_dump(exclude={"path"})
    return _digest(_READERS, name, settings, str(listing.root.resolve()), files)


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


@contextmanager
def _scratch(cache: Path) -> Iterator[Path]:
    """One process at a time works in it, and clears what a killed one left."""
    from filelock import FileLock

    cache.mkdir(parents=True, exist_ok=True)
    scratch = cache / ".preparing"
    with FileLock(cache / ".preparing.lock"):
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(exist_ok=True)
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def is_prepared(folder: Path) -> bool:
    return all((folder / f"{name}.npy").is_file() for name in _ARRAYS)


def _publish(made: Path, folder: Path) -> None:
    """A whole folder stays as it is: runs may have its arrays mapped."""
    if not is_prepared(folder):
        shutil.rmtree(folder, ignore_errors=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        made.rename(folder)


@contextmanager
def _naming(name: str, path: str | None) -> Iterator[None]:
    where = f"datasets.{name}" + (f" ({path})" if path else "")
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from error
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        raise UserError(
            f"{where}: {cause}. Check that its files can be read and that the `cache:` folder "
            "can be written and has room."
        ) from error

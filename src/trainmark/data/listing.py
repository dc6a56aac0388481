"""Which files a dataset's `path` stands for, and which array each one's name announces."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePath

from trainmark.data.limits import check_count
from trainmark.spec.errors import UserError

ARCHIVE_SUFFIXES = (".npz", ".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_ROLES = {
    "x": {"x", "images", "image", "inputs", "input", "features"},
    "y": {"y", "labels", "label", "targets", "target"},
}
_SPLITS = {
    "train": {"train", "training"},
    "test": {"test", "testing", "t10k"},
    "val": {"val", "valid", "validation"},
}


@dataclass(frozen=True)
class Listing:
    root: Path
    files: tuple[PurePath, ...]  # relative to the root, sorted

    @property
    def archives(self) -> dict[str, Path]:
        """The only archive under "", or one a split, such as train.npz and test.npz."""
        found = [file for file in self.files if file.name.lower().endswith(ARCHIVE_SUFFIXES)]
        if len(found) == 1:
            return {"": self.root / found[0]}
        by_split = {split_named(file.name.partition(".")[0]) or "": file for file in found}
        if "" in by_split or len(by_split) < len(found):
            return {}
        return {split: self.root / file for split, file in by_split.items()}


def list_source(path: Path) -> Listing:
    """One file of a set, such as x_train.npy, stands for the files beside it too."""
    if path.is_dir():
        return Listing(path, tuple(sorted(_walk(path))))
    if not path.is_file():
        raise UserError(f"there is no such file or folder. Paths start from {Path.cwd()}.")
    if not is_array_file(path):
        return Listing(path.parent, (PurePath(path.name),))
    beside = (file for file in path.parent.iterdir() if is_array_file(file) and file.is_file())
    return Listing(path.parent, tuple(sorted(PurePath(file.name) for file in beside)))


def _walk(root: Path) -> list[PurePath]:
    def fail(error: OSError) -> None:
        raise error

    found: list[PurePath] = []
    for top, folders, files in os.walk(root, onerror=fail, followlinks=True):
        here = Path(top).resolve()
        # A link back to a folder above would list everything again and again.
        folders[:] = [
            name
            for name in folders
            if _visible(name) and not here.is_relative_to((here / name).resolve())
        ]
        found += [PurePath(top, name).relative_to(root) for name in files if _visible(name)]
        check_count("the folder", len(found))
    return found


def _visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def is_array_file(file: PurePath) -> bool:
    return _visible(file.name) and bool(re.search(r"(\.npy|ubyte(\.gz)?)$", file.name, re.I))


def is_table(file: PurePath) -> bool:
    return file.suffix.lower() in (".csv", ".tsv", ".tab", ".parquet", *JSON_SUFFIXES)


def split_named(word: str) -> str | None:
    return next((split for split, words in _SPLITS.items() if word.lower() in words), None)


def array_named(file: PurePath) -> str | None:
    """`x_train` for x_train.npy, trainX.npy, train/images.npy or train-images-idx3-ubyte.gz."""
    words = re.split(r"[^a-z0-9]+", re.sub(r"([a-z])([A-Z])", r"\1_\2", file.name).lower())
    roles = [role for role, known in _ROLES.items() if known.intersection(words)]
    if not roles and "data" in words:
        roles = ["x"]
    if len(roles) != 1:
        return None
    splits = filter(None, map(split_named, [*words, file.parent.name]))
    return f"{roles[0]}_{next(splits, 'train')}"

"""Data with several arrays of inputs, each under its own name."""

import re
from pathlib import Path, PurePath

import numpy as np

from trainmark.data.arrays import read_npy
from trainmark.data.checks import check_arrays
from trainmark.data.listing import Listing, split_named
from trainmark.data.store import Array, Pieces, write_arrays
from trainmark.sections import Dataset
from trainmark.spec.errors import UserError, suggestion
from trainmark.spec.run import DataSpec, Tokens

BySplit = dict[str, Array]


def named_arrays(
    listing: Listing, entry: Dataset, left_out: list[str]
) -> tuple[dict[str, BySplit], BySplit | None]:
    """The inputs by name, and the targets."""
    files: dict[str, dict[str, PurePath]] = {}
    for file in (file for file in listing.files if file.suffix.lower() == ".npy"):
        name, split = _name_and_split(file)
        if files.setdefault(name, {}).setdefault(split, file) != file:
            raise UserError(f"both {files[name][split]} and {file} could be {name}. Keep one.")
    wanted = [*entry.inputs, *filter(None, [entry.target])]
    if missing := next((name for name in wanted if name not in files), None):
        raise UserError(f"it has no array '{missing}'. {suggestion(missing, files)}")
    held_out = "test" if "test" in files[wanted[0]] else "val"
    used = {name: {"train": "train", held_out: "test"} for name in wanted}
    left_out += [f.stem for n in files for s, f in files[n].items() if s not in used.get(n, ())]
    read = {
        name: {
            to: read_npy(listing.root / files[name][s])
            for s, to in splits.items()
            if s in files[name]
        }
        for name, splits in used.items()
    }
    return {name: read[name] for name in entry.inputs}, read.get(entry.target or "")


def masks_beside(listing: Listing, found: dict[str, Array], left_out: list[str]) -> BySplit | None:
    """The `attention_mask` that a tokenizer saved with x, if it hides any token."""
    if "x_train" not in found:
        return None
    files = {_name_and_split(f): f for f in listing.files if f.suffix.lower() == ".npy"}

    def of_x(wanted: str, splits: tuple[str, ...], x: Array) -> tuple[PurePath, Array] | None:
        named = (
            f for s in splits for key, f in files.items() if (key[0].lower(), key[1]) == (wanted, s)
        )
        arrays = ((file, read_npy(listing.root / file)) for file in named)
        return next(((f, a) for f, a in arrays if a.ndim == 2 and a.shape == x.shape[:2]), None)

    if (types := of_x("token_type_ids", ("train",), found["x_train"])) and types[1].any():
        raise UserError("it also holds token_type_ids. List all that the network gets as `inputs`.")
    masks = {
        split: of_x("attention_mask", saved_as, found[f"x_{split}"])
        for split, saved_as in {"train": ("train",), "test": ("test", "val")}.items()
        if f"x_{split}" in found
    }
    if all(mask is None or mask[1].all() for mask in masks.values()):
        return None
    whole = {split: mask for split, mask in masks.items() if mask}
    if lacking := masks.keys() - whole.keys():
        raise UserError(f"its {lacking.pop()} split has no attention_mask of x's shape. Add one.")
    used = {file.stem for file, _ in whole.values()}
    left_out[:] = [name for name in left_out if name not in used]
    return {split: mask for split, (_, mask) in whole.items()}


def _name_and_split(file: PurePath) -> tuple[str, str]:
    """From `mask_test.npy`, `test_mask.npy` or `test/mask.npy`."""
    for pattern in (r"(?P<name>.+)[_-](?P<split>[a-z]+)", r"(?P<split>[a-z]+)[_-](?P<name>.+)"):
        if (found := re.fullmatch(pattern, file.stem)) and (split := split_named(found["split"])):
            return found["name"], split
    return file.stem, split_named(file.parent.name) or "train"


def write_tree(
    name: str,
    entry: Dataset,
    inputs: dict[str, BySplit],
    targets: BySplit | None,
    folder: Path,
    left_out: list[str],
    tokens: Tokens | None = None,
) -> DataSpec:
    """The first input is stored as x, and the others as x1, x2 and so on."""
    first = next(iter(inputs.values()))
    classes = entry.classes if targets else 0
    targets = targets or {split: np.zeros(x.shape[:1], np.int32) for split, x in first.items()}
    arrays: dict[str, Pieces] = {}
    for number, (called, splits) in enumerate(inputs.items()):
        found = {f"x_{split}": x for split, x in splits.items()}
        found |= {f"y_{split}": y for split, y in targets.items()}
        try:
            checked = check_arrays(found, entry, classes)
        except UserError as error:
            raise UserError(f"with '{called}' as x, {error}") from error
        arrays |= {key.replace("x", f"x{number or ''}"): a for key, a in checked.arrays.items()}
    digest = write_arrays(folder, arrays)
    train, test = arrays["x_train"].shape, arrays["x_test"].shape
    sizes = train[1:], checked.classes, train[0], test[0]
    return DataSpec(name, digest, *sizes, tuple(left_out), tuple(inputs), tokens)

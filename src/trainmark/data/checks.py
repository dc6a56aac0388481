"""From arrays as they were saved to those that a worker reads, or the reason why they cannot be."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath

import numpy as np

from trainmark.data.arrays import read_npy
from trainmark.data.listing import Listing, split_named
from trainmark.data.store import Array, Pieces, row_slices, shuffled, write_arrays
from trainmark.sections import Dataset
from trainmark.spec.errors import UserError, suggestion
from trainmark.spec.run import DataSpec, Tokens

Arrays = Mapping[str, Array]
BySplit = dict[str, Array]


@dataclass(frozen=True)
class Checked:
    arrays: dict[str, Pieces]
    classes: int


def check_arrays(found: Arrays, entry: Dataset, classes: int | None) -> Checked:
    """`classes` is the count that the labels must keep to, or None to take it from them."""
    _check_pairs(found)
    used = [split for split in ("train", "test") if len(found.get(f"x_{split}", ()))]
    inputs, input_type = _inputs({f"x_{split}": found[f"x_{split}"] for split in used})
    targets, classes = _targets({f"y_{split}": found[f"y_{split}"] for split in used}, classes)
    target_type = "int32" if classes or _whole_type(targets) else "float32"
    arrays = {}
    for split, (source, rows) in _rows(inputs, entry).items():
        arrays[f"x_{split}"] = _taken(inputs[f"x_{source}"], rows, input_type)
        arrays[f"y_{split}"] = _taken(targets[f"y_{source}"], rows, target_type)
    return Checked(arrays, classes)


def _check_pairs(found: Arrays) -> None:
    for split in ("train", "test") if {"x_test", "y_test"} & found.keys() else ("train",):
        x, y = f"x_{split}", f"y_{split}"
        for name, role in ((x, "inputs"), (y, "labels")):
            if name not in found or found[name].ndim == 0:
                raise UserError(f"it has no array of {split} {role}. Add one named {name}.")
        if len(found[x]) != len(found[y]):
            raise UserError(
                f"{x} has {len(found[x]):,} samples but {y} has {len(found[y]):,} labels. "
                "Both need one row a sample."
            )
    if not len(found["x_train"]):
        raise UserError("x_train has no samples. Save it again.")


def _check_one_shape(arrays: Arrays) -> None:
    (train, first), *others = arrays.items()
    if 0 in first.shape:
        raise UserError(f"{train} has the shape {first.shape}, so it is empty. Save it again.")
    for name, array in others:
        if array.shape[1:] != first.shape[1:]:
            raise UserError(
                f"a row of {train} has the shape {first.shape[1:]}, and one of {name} has "
                f"{array.shape[1:]}. Give both splits the same shape."
            )
        if (array.dtype.kind in "US") != (first.dtype.kind in "US"):
            raise UserError(f"only one of {train} and {name} is text. Save both the same way.")


def _whole_type(arrays: Arrays) -> bool:
    return all(array.dtype.kind in "iu" for array in arrays.values())


def _value_range(arrays: Arrays) -> tuple[float, float]:
    """The least and greatest value, once all are known to be numbers that fit in 32 bits."""
    ends = []
    for name, array in arrays.items():
        if array.dtype.kind in "US":
            raise UserError(f"{name} holds text. Turn it into numbers, such as token ids.")
        limit = float(np.finfo(np.float32).max) if array.dtype.kind == "f" else 2**31 - 1
        for rows in row_slices(array):
            piece = array[rows]
            low, high = float(piece.min()), float(piece.max())
            if not -limit <= low <= high <= limit:
                place = tuple(np.argwhere(~(np.abs(piece.astype(np.float64)) <= limit))[0])
                value = "NaN" if np.isnan(piece[place]) else f"{piece[place]}, beyond 32 bits,"
                raise UserError(
                    f"{name} holds {value} in row {rows.start + place[0]}. "
                    "Remove such rows, or replace those values."
                )
            ends += [low, high]
    return min(ends), max(ends)


def _inputs(arrays: Arrays) -> tuple[Arrays, str]:
    _check_one_shape(arrays)
    low, high = _value_range(arrays)
    first = arrays["x_train"]
    if not _whole_type(arrays):
        if any(array.dtype.kind in "iu" for array in arrays.values()):
            types = " and ".join(f"{name} is {array.dtype}" for name, array in arrays.items())
            raise UserError(f"{types}, so they would be scaled differently. Use one type.")
        dtype = "float32"
    elif first.dtype == np.uint8 or first.ndim in (3, 4):
        dtype = "uint8" if low >= 0 and high <= 255 else "int32"
    else:
        dtype = "int32"
    if dtype == "uint8" and first.ndim == 4 and first.shape[1] in (1, 3) and first.shape[3] > 4:
        raise UserError(
            f"x_train has the shape {first.shape}, with channels first. Images are height, "
            "width, channels here: save x.transpose(0, 2, 3, 1)."
        )
    if first.ndim == 1 or (dtype == "uint8" and first.ndim == 3):
        arrays = {name: array[..., np.newaxis] for name, array in arrays.items()}
    return arrays, dtype


def _targets(arrays: Arrays, classes: int | None) -> tuple[Arrays, int]:
    _check_one_shape(arrays)
    if classes != 0 and (labels := _as_labels(arrays)):
        return labels, _class_count(labels, classes)
    if classes:
        raise UserError(
            f"y_train, of shape {arrays['y_train'].shape}, is not one whole label a sample, so it "
            f"cannot have {classes} classes. Save labels, or set classes: 0 for other targets."
        )
    _value_range(arrays)
    return arrays, 0


def _as_labels(arrays: Arrays) -> Arrays | None:
    """Names, whole numbers in one column and one-hot rows are all ways to write labels."""
    first = arrays["y_train"]
    if first.shape[1:] == (1,):
        return _as_labels({name: array[:, 0] for name, array in arrays.items()})
    if first.dtype.kind in "US" and first.ndim == 1:
        return _numbered(arrays)
    value_range = _value_range(arrays)
    if first.ndim > 2 or not all(map(_whole_values, arrays.values())):
        return None
    if first.ndim == 1:
        return {name: array.astype(np.int64) for name, array in arrays.items()}
    if value_range == (0, 1) and all((array.sum(axis=1) == 1).all() for array in arrays.values()):
        return {name: array.argmax(axis=1) for name, array in arrays.items()}
    return None


def _whole_values(array: Array) -> bool:
    pieces = (array[rows] for rows in row_slices(array))
    return array.dtype.kind != "f" or all(
        ((piece % 1 == 0) & (np.abs(piece.astype(np.float64)) < 2**31)).all() for piece in pieces
    )


def _numbered(arrays: Arrays) -> Arrays:
    """Class names in sorted order; names that are all numbers sort as numbers."""
    texts = {
        name: (np.char.decode(y, "latin1") if y.dtype.kind == "S" else y).tolist()
        for name, y in arrays.items()
    }
    names = sorted(set(texts["y_train"]))
    if all(name.isdecimal() for name in names):
        names.sort(key=int)
    if unseen := set(texts.get("y_test", ())).difference(names):
        raise UserError(
            f"the test split has the class {min(unseen)!r}, and the training split does not. "
            "Check its spelling, or remove it."
        )
    numbers = {name: number for number, name in enumerate(names)}
    return {name: np.array([numbers[label] for label in texts[name]]) for name in texts}


def _class_count(labels: Arrays, stated: int | None) -> int:
    seen = np.unique(labels["y_train"])
    classes = stated or max(int(seen[-1]) + 1, 1)
    for name, array in labels.items():
        if len(outside := np.flatnonzero((array < 0) | (array >= classes))):
            raise UserError(
                f"{name} has the label {array[outside[0]]} in row {outside[0]}, out of the range "
                f"0 to {classes - 1}. Number the classes from 0, or set `classes:` to their "
                "count (0 if these are not labels)."
            )
    if not stated and len(seen) < 2:
        raise UserError("all training samples are of one class. Add a second class.")
    if not stated and len(seen) * 2 < classes:
        raise UserError(
            f"y_train has only {len(seen):,} different labels, yet they go up to {classes - 1}. "
            f"Number them from 0, or set classes: {classes} if that is meant, or classes: 0 if "
            "these are not labels."
        )
    return classes


def _rows(inputs: Arrays, entry: Dataset) -> dict[str, tuple[str, Array]]:
    """For each split, the saved split that it comes from and its rows there."""
    count = len(inputs["x_train"])
    if "x_test" in inputs:
        return {name[2:]: (name[2:], np.arange(len(x))) for name, x in inputs.items()}
    held_out = max(1, round(count * entry.test_fraction)) if entry.test_fraction else 0
    if held_out >= count:
        raise UserError(
            f"test_fraction {entry.test_fraction} leaves none of its {count} samples to train on. "
            "Lower it."
        )
    order = shuffled(count, entry.split_seed)
    return {"train": ("train", order[held_out:]), "test": ("train", order[:held_out])}


def _taken(array: Array, rows: Array, dtype: str) -> Pieces:
    values = (array[rows[part]] for part in row_slices(array, len(rows)))
    return Pieces((len(rows), *array.shape[1:]), dtype, values)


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

"""Which split and which class each image of a folder belongs to, from its path."""

import re
import unicodedata
from pathlib import PurePath

from trainmark.data.listing import split_named
from trainmark.spec.errors import UserError

Labelled = list[tuple[PurePath, str]]
Parts = tuple[str, ...]
_ALSO_HELD_OUT = ("dev", "eval", "evaluation", "holdout")


def by_split(files: list[PurePath]) -> dict[str, Labelled]:
    """Under train, test and val."""
    # macOS stores accents decomposed, which would order the same folder differently.
    folders = {file: PurePath(unicodedata.normalize("NFC", str(file))).parts for file in files}
    files = sorted(files, key=folders.__getitem__)
    depth = _wrapping_folders(list(folders.values()))
    paths = {file: folders[file][depth:] for file in files}
    if all(
        len(parts) > 2 and _split(parts[1]) and not _split(parts[0]) for parts in paths.values()
    ):
        paths = {file: (parts[1], parts[0], *parts[2:]) for file, parts in paths.items()}
    splits = {"train": paths}
    if _has_splits(list(paths.values())):
        splits = _splits_of(paths)
        # Archives of one split each unpack to train/train/cat.
        depth = min(_wrapping_folders(list(members.values())) for members in splits.values())
        splits = {name: {f: parts[depth:] for f, parts in splits[name].items()} for name in splits}
    for members in splits.values():
        if loose := next((file for file, parts in members.items() if len(parts) < 2), None):
            raise UserError(
                f"{loose} is in no class's folder. Put each image in a folder named after its "
                "class, such as cat/1.png and dog/1.png."
            )
    return {name: [(f, parts[0]) for f, parts in splits[name].items()] for name in splits}


def _splits_of(paths: dict[PurePath, Parts]) -> dict[str, dict[PurePath, Parts]]:
    splits: dict[str, dict[PurePath, Parts]] = {}
    for file, parts in paths.items():
        if len(parts) < 2 or not (split := _split(parts[0])):
            raise UserError(f"{file} is beside the train and test folders. Move it into one.")
        splits.setdefault(split, {})[file] = parts[1:]
    if "train" not in splits:
        raise UserError(f"it has {' and '.join(splits)} folders, but none for training. Add one.")
    # Competitions keep their test labels back, and leave those images in one heap.
    if "val" in splits and len({parts[:-1] for parts in splits.get("test", {}).values()}) == 1:
        splits["unlabelled test"] = dict.fromkeys(splits.pop("test"), ("", ""))
    return splits


def _split(folder: str) -> str | None:
    """Of such names as train, Training, seg_train, train2017 and validation-set."""
    words = re.findall(r"[a-z]+", re.sub(r"(set|data|images)$", r" \1", folder.lower()))
    named = {split_named(word) or ("val" if word in _ALSO_HELD_OUT else None) for word in words}
    return next(iter(found)) if len(found := named - {None}) == 1 else None


def _has_splits(paths: list[Parts]) -> bool:
    """Whether train/ is a split, and not a class beside car/ and ship/."""
    only_splits = all(len(parts) > 1 and _split(parts[0]) for parts in paths)
    return only_splits or any(
        split_named(parts[0]) == "train" and len(parts) > 2 for parts in paths
    )


def _wrapping_folders(paths: list[Parts]) -> int:
    """How many levels hold nothing but one folder, as the top of an archive does."""
    depth = 0
    while all(len(parts) > depth + 2 and parts[depth] == paths[0][depth] for parts in paths):
        depth += 1
    return depth

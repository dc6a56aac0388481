"""A folder of images with one subfolder a class, under train/ and test/ or not."""

import math
import re
import tempfile
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from trainmark.data.limits import check_size
from trainmark.data.listing import Listing, split_named
from trainmark.data.store import Array, shuffled
from trainmark.sections import Dataset
from trainmark.spec.errors import UserError

# HEIC is listed so that such photos are reported as unreadable rather than passed over.
_IMAGE = re.compile(r"\.(avif|bmp|gif|heic|jfif|jpe?g|p[gp]m|png|tiff?|webp)", re.IGNORECASE)
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "F")
_WHITE = np.float32(65535)
Labelled = list[tuple[PurePath, str]]
Parts = tuple[str, ...]
_ALSO_HELD_OUT = ("dev", "eval", "evaluation", "holdout")


def read_images(
    listing: Listing, entry: Dataset, scratch: Path, left_out: list[str] | None = None
) -> dict[str, Array] | None:
    files = [file for file in listing.files if _IMAGE.fullmatch(file.suffix)]
    if not files or (listing.archives and all(len(file.parts) == 1 for file in files)):
        return None
    found = by_split(files)
    splits = {"train": found.pop("train")}
    if held_out := found.pop("test", None) or found.pop("val", None):
        splits["test"] = held_out
    if left_out is not None:
        left_out += [f"the {name} images" for name in found]
    used = [file for labelled in splits.values() for file, _ in labelled]
    shape, is_deep = _common_shape(listing.root, used, entry.image_size)
    dtype, decode = (np.dtype("f4"), _decode_deep) if is_deep else (np.dtype("u1"), _decode)
    check_size("the decoded images", len(used) * math.prod(shape) * dtype.itemsize, scratch)
    arrays: dict[str, Array] = {}
    for split, labelled in splits.items():
        # Folders come class by class, and a run may use only the first samples.
        mixed = [labelled[row] for row in shuffled(len(labelled), entry.split_seed)]
        with tempfile.TemporaryFile(dir=scratch) as pixels:
            for file, _ in mixed:
                pixels.write(decode(listing.root, file, shape))
            pixels.flush()
            arrays[f"x_{split}"] = np.memmap(pixels, dtype, "r", shape=(len(mixed), *shape))
        arrays[f"y_{split}"] = np.array([label for _, label in mixed])
    return arrays


@contextmanager
def _opened(root: Path, file: PurePath) -> Iterator[Image.Image]:
    try:
        with Image.open(root / file) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise UserError(
            f"{file} cannot be read as an image ({cause}). Save it as PNG or JPEG, or remove it."
        ) from error


def _common_shape(
    root: Path, files: list[PurePath], size: list[int] | None
) -> tuple[tuple[int, ...], bool]:
    """And whether any image has more than 8 bits a channel."""
    sizes: dict[tuple[int, int], PurePath] = {}
    channels, is_deep = 1, False
    for file in files:
        with _opened(root, file) as image:
            is_deep |= _is_deep(image)
            if image.mode not in _GREY_MODES:
                channels = 3
            if not size:
                width, height = ImageOps.exif_transpose(image).size
                sizes.setdefault((height, width), file)
        if len(sizes) > 1:
            found = " and ".join(f"{name} is {h}x{w}" for (h, w), name in sizes.items())
            raise UserError(
                f"its images differ in size: {found}. Set image_size: [HEIGHT, WIDTH] to "
                "resize them all."
            )
    height, width = (size[0], size[-1]) if size else next(iter(sizes))
    return (height, width, channels), is_deep


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I") or any(
        ";16" in str(t.args) and "GR;" not in str(t.args) for t in getattr(image, "tile", ())
    )


def _decode_deep(root: Path, file: PurePath, shape: tuple[int, ...]) -> bytes:
    """As floats from 0 to 1, since a byte would lose all of a 12-bit image but 16 shades."""
    height, width, channels = shape
    with _opened(root, file) as stored:
        if not _is_deep(stored):
            return (np.frombuffer(_decode(root, file, shape), np.uint8) / np.float32(255)).tobytes()
        if stored.mode.startswith("I"):
            values = np.asarray(ImageOps.exif_transpose(stored), np.float32)[..., np.newaxis]
        else:
            values = _deep_colours(root / file)
        if values.min() < 0 or values.max() > _WHITE:
            raise ValueError("its pixels lie outside the 0 to 65,535 of 16 bits")
    planes = (Image.fromarray(plane / _WHITE) for plane in np.moveaxis(values, 2, 0))
    resized = [
        np.asarray(plane.resize((width, height), Image.Resampling.BILINEAR)) for plane in planes
    ]
    return np.broadcast_to(np.dstack(resized), (height, width, channels)).tobytes()


def _deep_colours(path: Path) -> Array:
    """Pillow keeps one byte of each value. Told that the order is the other, it keeps the other."""
    with Image.open(path) as high, Image.open(path) as low:
        if high.format != "PNG" or high.tile[0].args != "RGB;16B":
            raise ValueError("16-bit colour is read only from PNG files without transparency")
        low.tile = [tile._replace(args="RGB;16L") for tile in low.tile]
        halves = [np.asarray(ImageOps.exif_transpose(half), np.float32) for half in (high, low)]
    return 256 * halves[0] + halves[1]


def _decode(root: Path, file: PurePath, shape: tuple[int, ...]) -> bytes:
    height, width, channels = shape
    with _opened(root, file) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode == "F":
            raise ValueError("its pixels are floating-point numbers of unknown range")
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("RGB" if channels == 3 else "L")
        return image.resize((width, height), Image.Resampling.BILINEAR).tobytes()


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

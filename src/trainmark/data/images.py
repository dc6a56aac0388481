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

Labelled = list[tuple[PurePath, str]]


def read_images(listing: Listing, entry: Dataset, scratch: Path) -> dict[str, Array] | None:
    files = [file for file in listing.files if _IMAGE.fullmatch(file.suffix)]
    if not files or (listing.archives and all(len(file.parts) == 1 for file in files)):
        return None
    splits = _by_split(files)
    used = [file for labelled in splits.values() for file, _ in labelled]
    shape = _common_shape(listing.root, used, entry.image_size)
    check_size("the decoded images", len(used) * math.prod(shape), scratch)
    arrays: dict[str, Array] = {}
    for split, labelled in splits.items():
        # Folders come class by class, and a run may use only the first samples.
        mixed = [labelled[row] for row in shuffled(len(labelled), entry.split_seed)]
        with tempfile.TemporaryFile(dir=scratch) as pixels:
            for file, _ in mixed:
                pixels.write(_decode(listing.root, file, shape))
            pixels.flush()
            arrays[f"x_{split}"] = np.memmap(pixels, np.uint8, "r", shape=(len(mixed), *shape))
        arrays[f"y_{split}"] = np.array([label for _, label in mixed])
    return arrays


def _by_split(files: list[PurePath]) -> dict[str, Labelled]:
    # macOS stores accents decomposed, which would order the same folder differently.
    folders = {file: PurePath(unicodedata.normalize("NFC", str(file))).parts for file in files}
    files = sorted(files, key=folders.__getitem__)
    depth = _wrapping_folders(list(folders.values()))
    splits: dict[str, list[PurePath]] = {"train": files}
    if _has_splits([parts[depth:] for parts in folders.values()]):
        splits = {}
        for file in files:
            if not (split := split_named(folders[file][depth])):
                raise UserError(f"{file} is beside the train and test folders. Move it into one.")
            splits.setdefault(split, []).append(file)
        held_out = splits.get("test") or splits.get("val")
        splits = {"train": splits["train"]} | ({"test": held_out} if held_out else {})
        depth += 1
    for members in splits.values():
        if loose := next((file for file in members if len(folders[file]) < depth + 2), None):
            raise UserError(
                f"{loose} is in no class's folder. Put each image in a folder named after its "
                "class, such as cat/1.png and dog/1.png."
            )
    return {
        name: [(file, folders[file][depth]) for file in split] for name, split in splits.items()
    }


def _has_splits(paths: list[tuple[str, ...]]) -> bool:
    """Whether train/ is a split, and not a class beside car/ and ship/."""
    training = [parts for parts in paths if split_named(parts[0]) == "train"]
    only_splits = all(split_named(parts[0]) for parts in paths)
    return any(only_splits or len(parts) > 2 for parts in training)


def _wrapping_folders(paths: list[tuple[str, ...]]) -> int:
    """How many levels hold nothing but one folder, as the top of an archive does."""
    depth = 0
    while all(len(parts) > depth + 2 and parts[depth] == paths[0][depth] for parts in paths):
        depth += 1
    return depth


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


def _common_shape(root: Path, files: list[PurePath], size: list[int] | None) -> tuple[int, ...]:
    sizes: dict[tuple[int, int], PurePath] = {}
    channels = 1
    for file in files:
        with _opened(root, file) as image:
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
    return (size[0], size[-1], channels) if size else (*next(iter(sizes)), channels)


def _decode(root: Path, file: PurePath, shape: tuple[int, ...]) -> bytes:
    height, width, channels = shape
    with _opened(root, file) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode == "F":
            raise ValueError("its pixels are floating-point numbers of unknown range")
        if image.mode.startswith("I"):  # `convert` would clip 16-bit values, not scale them
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("RGB" if channels == 3 else "L")
        return image.resize((width, height), Image.Resampling.BILINEAR).tobytes()

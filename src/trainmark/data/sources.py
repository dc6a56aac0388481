"""From the files of a source, in whichever layout, to checked arrays and their identity."""

from pathlib import Path

from trainmark.data.archives import unpack
from trainmark.data.arrays import read_array_files, read_cifar
from trainmark.data.builtin import BUILTINS
from trainmark.data.checks import check_arrays, masks_beside, named_arrays, write_tree
from trainmark.data.images import read_images
from trainmark.data.listing import Listing, is_table, list_source
from trainmark.data.store import Array, write_arrays
from trainmark.data.texts import tokenize
from trainmark.sections import Dataset
from trainmark.spec.errors import UserError
from trainmark.spec.files import file_digest
from trainmark.spec.run import DataSpec


def convert(name: str, entry: Dataset, listing: Listing, scratch: Path, target: Path) -> DataSpec:
    """Write the four arrays into `target`, a new folder."""
    left_out: list[str] = []
    path = Path(entry.path or "").expanduser()
    if entry.is_text:
        text = tokenize(path, entry, scratch, left_out)
        inputs = {called: {"train": array} for called, array in text.inputs.items()}
        targets = None if text.targets is None else {"train": text.targets}
        entry = entry.model_copy(update={"classes": 0}) if text.tokens.layout else entry
        return write_tree(name, entry, inputs, targets, target, left_out, text.tokens)
    if (entry.inputs or entry.target) and not _is_table(path, entry):
        if not entry.inputs:
            raise UserError("`target` names an array, so name those of the `inputs` too.")
        listing = _unpacked(listing, scratch) if listing.archives else listing
        return write_tree(name, entry, *named_arrays(listing, entry, left_out), target, left_out)
    found, identity = _read(listing, entry, scratch, left_out), None
    if found is None and (archives := listing.archives):
        sha256 = file_digest(archives[""]) if "" in archives else None
        identity = next((b.spec.digest for b in BUILTINS.values() if sha256 in b.archives), None)
        listing = _unpacked(listing, scratch)
        found = _read(listing, entry, scratch, left_out)
    if found is None:
        raise UserError(_nothing_known(listing))
    if not _is_table(path, entry) and (masks := masks_beside(listing, found, left_out)):
        x, y = ({key[2:]: a for key, a in found.items() if key[0] == role} for role in "xy")
        return write_tree(name, entry, {"x": x, "attention_mask": masks}, y, target, left_out)
    classes = entry.classes
    if classes is None and name in BUILTINS:
        classes = BUILTINS[name].spec.classes
    checked = check_arrays(found, entry, classes)
    content = write_arrays(target, checked.arrays)
    train, test = checked.arrays["x_train"].shape, checked.arrays["x_test"].shape
    # Targets that are not labels keep their saved shape, which the archive's identity does not say.
    digest = identity if identity and checked.classes else content
    return DataSpec(name, digest, train[1:], checked.classes, train[0], test[0], tuple(left_out))


def _is_table(path: Path, entry: Dataset) -> bool:
    """Excel saves its tab-separated and Unicode tables as .txt."""
    return is_table(path) or bool(entry.target and path.suffix.lower() == ".txt")


def _unpacked(listing: Listing, scratch: Path) -> Listing:
    for split, archive in listing.archives.items():
        unpack(archive, scratch / "unpacked" / split)
    return list_source(scratch / "unpacked")


def _read(
    listing: Listing, entry: Dataset, scratch: Path, left_out: list[str]
) -> dict[str, Array] | None:
    if _is_table(path := Path(entry.path or "").expanduser(), entry):
        from trainmark.data.tables import arrays_of_table

        return arrays_of_table(path, entry, left_out)
    arrays = read_cifar(listing) or read_array_files(listing, scratch, left_out)
    if arrays and entry.image_size:
        raise UserError("image_size resizes image files only, and it holds arrays. Remove the key.")
    return arrays or read_images(listing, entry, scratch, left_out)


def _nothing_known(listing: Listing) -> str:
    names = ", ".join(map(str, listing.files[:6])) + (", ..." if listing.files[6:] else "")
    return (
        f"it holds {names or 'no files'}, in no known layout. Set path to one of these: an .npz "
        "file or a folder of .npy files with arrays named x and y (or x_train, y_train, x_test "
        "and y_test); a folder of images with a subfolder a class; IDX files; CIFAR-10's batches; "
        "one zip or tar archive of any of them; or a text, CSV, JSON Lines or Parquet file."
    )

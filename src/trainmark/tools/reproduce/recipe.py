"""All that a results folder gives to run it again here, and what it lacks. Nothing runs code."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import ValidationError

from trainmark.analysis.findings import some_of
from trainmark.analysis.grouping import grouped
from trainmark.machine.hardware import Hardware, lack
from trainmark.recipe.contents import Contents, DataOrigin, RecipeFolder, SourceFile
from trainmark.recipe.secrets import lacking_secrets
from trainmark.records.read import read_versioned
from trainmark.spec.errors import UserError
from trainmark.spec.files import file_digest
from trainmark.study.config import Config, Device
from trainmark.study.grid import known_name
from trainmark.study.yaml_file import read_yaml

# The folder has no say in where this machine writes.
_OF_THIS_MACHINE = {"results", "cache", "remeasure"}
_LOCKS = "original-locks"
# These lead to another site's machines, or describe its cards.
_OF_THE_SITE = ("slurm", "address", "python", "price_per_hour", "peak_tflops", "card")
_LOCAL_IMAGE = ("/", ".", "~")


@dataclass
class Recipe:
    config: dict[str, Any]  # of one study
    datasets: dict[str, DataOrigin] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)  # by their path in the new folder
    lacks: dict[str, list[str]] = field(default_factory=dict)  # a sentence, and whom it stops
    notes: list[str] = field(default_factory=list)

    @property
    def study(self) -> dict[str, Any]:
        settings: dict[str, Any] = self.config["studies"][self.config["run"][0]]
        return settings

    @property
    def left_out(self) -> set[str]:
        """The networks that cannot run."""
        return {network for networks in self.lacks.values() for network in networks}


def read_recipe(folder: RecipeFolder, into: Path) -> Recipe:
    contents = read_versioned(folder.contents, Contents)
    try:
        config = Config.model_validate(read_yaml(folder.config))
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise UserError(
            f"{folder.config} cannot be used, at {place or 'its top'}: {problem['msg']} "
            "If a newer trainmark wrote it, upgrade trainmark."
        ) from error
    if len(config.studies) != 1:
        raise UserError(f"{folder.config} is damaged: it must hold exactly one study.")
    settings = config.model_dump(
        mode="json", exclude_defaults=True, by_alias=True, exclude=_OF_THIS_MACHINE
    )
    settings["run"] = list(config.studies)
    if config.runtime != "host":  # any engine will do
        settings.pop("runtime", None)
    recipe = Recipe(settings, contents.datasets, notes=contents.notes)
    _add_files(recipe, folder, contents.files, into)
    _add_locks(recipe, folder)
    recipe.lacks |= lacking_secrets(contents)
    return recipe


def _add_locks(recipe: Recipe, folder: RecipeFolder) -> None:
    """Whatever has to be installed here then gets the versions that the original had."""
    for lock in sorted(folder.locks.glob("*.txt")):
        if not lock.resolve().is_relative_to(folder.study.root.resolve()):
            raise UserError(f"{lock} is a link to a file outside its folder.")
        recipe.files[f"{_LOCKS}/{lock.name}"] = lock
        recipe.config.setdefault("images", {})["locks"] = _LOCKS


def _add_files(
    recipe: Recipe, folder: RecipeFolder, files: dict[str, SourceFile], into: Path
) -> None:
    missing = []
    for place, file in files.items():
        stored = folder.files / place
        leaves = PurePosixPath(place).is_absolute() or ".." in PurePosixPath(place).parts
        if leaves or not stored.resolve().is_relative_to(folder.study.root.resolve()):
            raise UserError(f"{folder.contents} names a file outside its folder: {place!r}.")
        if not (found := next(filter(Path.is_file, [stored, into / place]), None)):
            missing.append((file.withheld or "lost", place))
            continue
        recipe.files[place] = found
        if file.sha256 not in (None, file_digest(found)):
            recipe.notes.append(f"{place} is not the file that was measured: its checksum differs.")
    for why, places in grouped(missing).items():
        lack = (
            f"The folder lacks {some_of(places)} ({why}). Ask the author, and put what you get "
            f"at the same path in {into}."
        )
        recipe.lacks[lack] = [network for place in places for network in files[place].networks]


def keep_networks(recipe: Recipe, names: set[str]) -> None:
    """The others leave the grid, as even an excluded network must have its files."""
    study, kept = recipe.study, {name.lower() for name in names}
    for selector in [study["grid"], *study.get("exclude", []), study.get("baseline") or {}]:
        if "network" in selector:
            selector["network"] = [name for name in selector["network"] if name.lower() in kept]
    study["exclude"] = [rule for rule in study.get("exclude", []) if rule.get("network") != []]
    if (study.get("baseline") or {}).get("network") == []:
        del study["baseline"]
    if lacking := ", ".join(sorted(recipe.left_out)):
        recipe.notes.append(f"These networks are left out, for what they lack: {lacking}.")


def parse_pairs(option: str, pairs: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """Such as `--data photos=~/photos`."""
    given, names = {}, list(known)
    for pair in pairs:
        name, _, value = pair.partition("=")
        if not value:
            raise UserError(f"{option} takes NAME=VALUE, not '{pair}'.")
        if not names:
            raise UserError(f"{option} {name}: this folder has nothing that needs it.")
        given[known_name(name, names, option, "name")] = value
    return given


def private_datasets(recipe: Recipe) -> dict[str, list[DataOrigin]]:
    """By the config's name. Text has an origin for each tokenizer, named as `corpus (gpt2)`."""
    origins = grouped((name.partition(" (")[0], each) for name, each in recipe.datasets.items())
    entries = recipe.config.get("datasets", {})
    return {name: origins[name] for name in origins if "path" in entries.get(name, {})}


def find_data(recipe: Recipe, given: Mapping[str, str], into: Path) -> None:
    """Point each private dataset to its files here, or note that they are missing."""
    for name, origins in private_datasets(recipe).items():
        entry = recipe.config["datasets"][name]
        if name in given and not Path(given[name]).expanduser().exists():
            raise UserError(f"--data {name}: there is no file or folder {given[name]}.")
        if found := next(_places(given.get(name), entry["path"], into), None):
            entry["path"] = str(found.absolute())
            continue
        was_at = f"came from {entry['path']} and " if entry["path"] else ""
        lack = (
            f"The dataset '{name}' is not here. It {was_at}has the checksum "
            f"{origins[0].sha256[:12]}. Ask for it, and add --data {name}=PATH."
        )
        recipe.lacks[lack] = [network for origin in origins for network in origin.networks]


def _places(given: str | None, written: str, into: Path) -> Iterator[Path]:
    if given:
        yield Path(given).expanduser()
    elif written:
        path = Path(written).expanduser()
        yield from filter(Path.exists, [into / path, path])


def map_devices(recipe: Recipe, chosen: Mapping[str, Device], here: Hardware) -> dict[str, str]:
    """Returns each profile's new name. It changes with the kind, or a CPU would pose as a GPU."""
    names, profiles = {}, {}
    for name, theirs in recipe.config.get("devices", {}).items():
        if name in chosen:
            ours = chosen[name].model_dump(mode="json", exclude_defaults=True)
        else:
            ours = _portable(name, theirs, here, recipe.notes)
        names[name] = name if ours["kind"] == theirs["kind"] else f"{ours['kind']}-for-{name}"[:64]
        profiles[names[name]] = ours
    recipe.config["devices"] = profiles
    study, by_lower = recipe.study, {old.lower(): new for old, new in names.items()}
    for selector in [study["grid"], *study.get("exclude", []), study.get("baseline") or {}]:
        if "device" in selector:
            selector["device"] = [by_lower.get(old.lower(), old) for old in selector["device"]]
    # A label such as "RTX 4090" is true only of the original's hardware.
    study["labels"] = {k: v for k, v in study.get("labels", {}).items() if k not in names}
    images = recipe.config.get("images", {})
    if _is_a_file(images.get("base")):
        recipe.notes.append(
            f"The base image {images.pop('base')} was a file there, and is not used."
        )
    return names


def _portable(
    name: str, theirs: dict[str, Any], here: Hardware, notes: list[str]
) -> dict[str, Any]:
    foreign = [key for key in theirs if key in _OF_THE_SITE]
    foreign += ["image"] * _is_a_file(theirs.get("image"))
    ours = {key: value for key, value in theirs.items() if key not in foreign}
    if foreign:
        notes.append(f"Device '{name}' runs without the other site's {', '.join(foreign)}.")
    if ours.get("threads", 0) > here.cpus:
        notes.append(f"Device '{name}' had {ours['threads']} threads, and has {here.cpus} here.")
        ours["threads"] = here.cpus
    return ours


def _is_a_file(image: str | None) -> bool:
    if image is None or "://" in image:
        return False
    return image.startswith(_LOCAL_IMAGE) or image.endswith((".sif", ".simg"))


def absent_hardware(recipe: Recipe, names: Mapping[str, str], here: Hardware) -> list[str]:
    """A sentence for each of `names` that this machine cannot run."""
    profiles = {
        old: Device.model_validate(recipe.config["devices"][new]) for old, new in names.items()
    }
    return [
        f"Device '{name}' is not on this machine. {missing} To check its results on other "
        f"hardware, add --device {name}=PROFILE, such as {name}=cpu."
        for name, profile in profiles.items()
        if (missing := lack(profile.shape, profile.address, here))
    ]

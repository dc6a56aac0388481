"""All that a results folder gives to run it again, and what it lacks. Nothing here runs code."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import ValidationError

from trainmark.analysis.findings import some_of
from trainmark.analysis.grouping import grouped
from trainmark.recipe.contents import Contents, DataOrigin, RecipeFolder, SourceFile
from trainmark.recipe.secrets import lacking_secrets
from trainmark.records.read import read_versioned
from trainmark.spec.errors import UserError
from trainmark.spec.files import file_digest
from trainmark.study.config import Config
from trainmark.study.grid import known_name
from trainmark.study.yaml_file import read_yaml

# The folder has no say in where this machine writes.
_OF_THIS_MACHINE = {"results", "cache", "remeasure"}


@dataclass
class Kit:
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


def read_kit(folder: RecipeFolder, into: Path) -> Kit:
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
    kit = Kit(settings, contents.datasets, notes=contents.notes)
    _add_files(kit, folder, contents.files, into)
    kit.lacks |= lacking_secrets(contents)
    return kit


def _add_files(kit: Kit, folder: RecipeFolder, files: dict[str, SourceFile], into: Path) -> None:
    missing = []
    for place, file in files.items():
        stored = folder.files / place
        leaves = PurePosixPath(place).is_absolute() or ".." in PurePosixPath(place).parts
        if leaves or not stored.resolve().is_relative_to(folder.study.root.resolve()):
            raise UserError(f"{folder.contents} names a file outside its folder: {place!r}.")
        if not (found := next(filter(Path.is_file, [stored, into / place]), None)):
            missing.append((file.withheld or "lost", place))
            continue
        kit.files[place] = found
        if file.sha256 not in (None, file_digest(found)):
            kit.notes.append(f"{place} is not the file that was measured: its checksum differs.")
    for why, places in grouped(missing).items():
        lack = (
            f"The folder lacks {some_of(places)} ({why}). Ask the author, and put what you get "
            f"at the same path in {into}."
        )
        kit.lacks[lack] = [network for place in places for network in files[place].networks]


def keep_networks(kit: Kit, names: set[str]) -> None:
    """The others leave the grid, as even an excluded network must have its files."""
    study, kept = kit.study, {name.lower() for name in names}
    for selector in [study["grid"], *study.get("exclude", []), study.get("baseline") or {}]:
        if "network" in selector:
            selector["network"] = [name for name in selector["network"] if name.lower() in kept]
    study["exclude"] = [rule for rule in study.get("exclude", []) if rule.get("network") != []]
    if (study.get("baseline") or {}).get("network") == []:
        del study["baseline"]
    if lacking := ", ".join(sorted(kit.left_out)):
        kit.notes.append(f"These networks are left out, for what they lack: {lacking}.")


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


def private_datasets(kit: Kit) -> dict[str, list[DataOrigin]]:
    """By the config's name. Text has an origin for each tokenizer, named as `corpus (gpt2)`."""
    origins = grouped((name.partition(" (")[0], each) for name, each in kit.datasets.items())
    entries = kit.config.get("datasets", {})
    return {name: origins[name] for name in origins if "path" in entries.get(name, {})}


def find_data(kit: Kit, given: Mapping[str, str], into: Path) -> None:
    """Point each private dataset to its files here, or note that they are missing."""
    for name, origins in private_datasets(kit).items():
        entry = kit.config["datasets"][name]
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
        kit.lacks[lack] = [network for origin in origins for network in origin.networks]


def _places(given: str | None, written: str, into: Path) -> Iterator[Path]:
    if given:
        yield Path(given).expanduser()
    elif written:
        path = Path(written).expanduser()
        yield from filter(Path.exists, [into / path, path])

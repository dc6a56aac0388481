"""Storing a study's config, source files, locks and the origins of its data beside its records."""

import hashlib
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import yaml

from trainmark.data.builtin import BUILTINS
from trainmark.parsing.text import decode_text
from trainmark.recipe.contents import Contents, DataOrigin, RecipeFolder, Secret, SourceFile
from trainmark.recipe.secrets import secret_variables_in, why_withheld, without_home_folder
from trainmark.spec.files import atomic_file, file_digest
from trainmark.spec.home import Value, each_text, home_paths, with_home, without_home
from trainmark.spec.run import DataSpec
from trainmark.spec.secrets import ALIAS, WITHHELD, Secrets, aliases_in, known_secrets
from trainmark.study.config import Config
from trainmark.study.secrets import secrets_of
from trainmark.study.study import Study

MOST_MB = 100  # of all files together, as `files` may name a folder of data
_OF_A_TOKENIZER = {".json", ".txt", ".model"}
_IN_SPECS = ("command", "args")
_INSTALLED = {"site-packages", "dist-packages"}
_ELSEWHERE = Path("elsewhere")
# A path that does not start at the working folder: alone, or as a word of a command.
_FOREIGN_PATH = re.compile(r"(?<![^\s='\"])(?:/|~/|\.\./)[^\s:'\"]*")


def absolute(path: str | Path) -> Path:
    """Without `..`, but with links kept, as the code finds its files by the links' names."""
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


class Places:
    """Files keep their places relative to one another, so that they still find each other."""

    def __init__(self, files: Iterable[Path], import_roots: Iterable[Path] = ()) -> None:
        self._roots = [Path.cwd(), *import_roots]
        self._files = set(files)
        outside = [file.parent for file in self._files if not self._root_of(file)]
        self._common = Path(os.path.commonpath(outside)) if outside else None

    def _root_of(self, path: Path) -> Path | None:
        return next((root for root in self._roots if path.is_relative_to(root)), None)

    def of(self, path: Path) -> str | None:
        """None unless it is one of the files, or the folder of some."""
        if path not in self._files and not any(file.is_relative_to(path) for file in self._files):
            return None
        if not (root := self._root_of(path) or self._common) or not path.is_relative_to(root):
            return None
        place = path.relative_to(root)
        for home in map(Path, home_paths()):
            if root in home.parents and path.is_relative_to(home):
                place = "home" / path.relative_to(home)
        return (place if self._root_of(path) else _ELSEWHERE / place).as_posix()

    def rewritten(self, value: Any) -> Any:
        """Part of a config, with each path to these files made to start at the recipe's."""
        if isinstance(value, dict):
            return {key: self.rewritten(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.rewritten(item) for item in value]
        if not isinstance(value, str):
            return value
        # As a whole first, since a path may hold spaces. A source ends in :FUNCTION.
        path, colon, function = value.partition(":")
        if _FOREIGN_PATH.match(path) and (place := self.of(absolute(path))):
            return f"{place}{colon}{function}"
        return _FOREIGN_PATH.sub(lambda word: self.of(absolute(word[0])) or word[0], value)


def write_recipe(study: Study, config: Config) -> None:
    """It follows study.json, so it describes the cells that the tables show."""
    folder, needs = RecipeFolder(study.folder), _needs(study, config)
    places = Places(needs, [*_import_roots(study, config), *study.directories.values()])
    files, notes = {}, list[str]()
    # A password such as `synthetic` must not spoil the config.
    secrets = Secrets(frozenset(secrets_of(config).distinctive))
    requirements = config.images.requirements and absolute(config.images.requirements)
    room = MOST_MB * 2**20
    for path in sorted(needs, key=lambda path: (path.suffix != ".py", path.stat().st_size)):
        place, networks = str(places.of(path)), needs[path]
        if any(secret in place for secret in secrets.values):
            files[secrets.filtered(place)] = SourceFile(None, networks, "its name holds a secret")
            continue
        if path.stat().st_size > room:
            files[place] = SourceFile(file_digest(path), networks, f"over {MOST_MB} MB in all")
            continue
        content = path.read_bytes()
        room -= len(content)
        if path == requirements:
            content = _cleaned(decode_text(content), secrets, place, notes).encode()
        if why := why_withheld(path, content, secrets):
            files[place] = SourceFile(None, networks, why)
            continue
        content = without_home_folder(content)
        for name in secret_variables_in(content) if path.suffix in (".py", ".sh") else ():
            notes.append(f"{place} names the secret variable {name}. Set it to one of your own.")
        files[place] = SourceFile(hashlib.sha256(content).hexdigest(), networks)
        _keep(folder.files / place, content)
        if os.access(path, os.X_OK) and not os.access(folder.files / place, os.X_OK):
            shutil.copymode(path, folder.files / place)  # a command may be a script
    own = _own_config(study, config, places, needs)
    # What specs are made from has aliases. The rest is paths and addresses.
    aliased = {"studies": own.pop("studies")}
    of_specs = {
        name: {key: entry.pop(key) for key in _IN_SPECS if key in entry}
        for name, entry in own.get("networks", {}).items()
    }
    own = _cleaned(own, secrets, "config.yaml", notes) | aliased
    for name, entry in own.get("networks", {}).items():
        entry |= of_specs[name]
    _keep(folder.config, yaml.safe_dump(own, sort_keys=False).encode())
    origins = each_text(dict(_origins(study)), secrets.filtered)
    contents = Contents(datasets=origins, files=files, notes=notes, secrets=_secrets(study))
    _keep(folder.contents, msgspec.json.format(msgspec.json.encode(contents)) + b"\n")
    kept = {folder.files / place for place, file in files.items() if not file.withheld}
    for stale in set(filter(Path.is_file, folder.files.rglob("*"))) - kept:
        stale.unlink()


def write_locks(study: Study, locks: Mapping[str, str], *, on_host: bool) -> None:
    """Of the software that is about to measure the study."""
    folder = RecipeFolder(study.folder).locks
    for name, text in locks.items():
        _keep(folder / name, known_secrets().filtered(text).encode())
    if on_host:
        # Names and versions alone: the address that a package came from may hold a login.
        found = (package.metadata for package in metadata.distributions())
        pins = {f"{about['Name']}=={about['Version']}\n" for about in found if "Name" in about}
        others = (pin for pin in pins if not pin.startswith("trainmark=="))
        _keep(folder / "host.txt", "".join(sorted(others, key=str.lower)).encode())


def _keep(path: Path, content: bytes) -> None:
    if not path.is_file() or path.read_bytes() != content:
        with atomic_file(path) as stream:
            stream.write(content)


def _cleaned(value: Value, secrets: Secrets, name: str, notes: list[str]) -> Value:
    cleaned = each_text(value, secrets.filtered)
    if repr(cleaned).count(WITHHELD) > repr(value).count(WITHHELD):
        notes.append(f"A secret in {name} was replaced by the word {WITHHELD}.")
    return cleaned


def _secrets(study: Study) -> dict[str, Secret]:
    """Each is told by the first place where it stands."""
    found: dict[str, Secret] = {}
    for spec in study.specs:
        command = spec.network.command
        uses = [*spec.cell.dotted, *((f"args.{key}", v) for key, v in spec.network.args.items())]
        for before, word in pairwise(["", *command]):
            is_value = before.startswith("-") and not ("=" in before or word.startswith("-"))
            uses.append((before if is_value else ALIAS.sub("...", word), word))
        for use, value in uses:
            for alias in aliases_in(value):
                networks = found.setdefault(alias, Secret(use)).networks
                networks += {spec.cell.network} - set(networks)
    return found


def _needs(study: Study, config: Config) -> dict[Path, list[str]]:
    """Each file to keep, and the networks that need it. An installed package is the lock's."""
    needs: dict[Path, list[str]] = {}
    pairs = [(network, file) for network, files in study.files.items() for file in files]
    for name, origin in _origins(study):
        if (entry := study.datasets[name]) and entry.tokenizer:
            local = absolute(entry.tokenizer)
            inside = [local, *(file for file in local.glob("*") if file.suffix in _OF_A_TOKENIZER)]
            pairs += [(n, file) for file in inside if file.is_file() for n in origin.networks]
    for network, file in pairs:
        if not _INSTALLED & set(file.parts):
            needs.setdefault(absolute(file), []).append(network)
    if config.images.requirements and absolute(config.images.requirements).is_file():
        needs.setdefault(absolute(config.images.requirements), [])
    return needs


def _import_roots(study: Study, config: Config) -> Iterator[Path]:
    """A module that was found on Python's path must lie where the working folder will be."""
    for network, top in study.sources.items():
        module = (config.networks[network].source or "").strip().rpartition(":")[0]
        if module and not module.endswith(".py") and not _INSTALLED & set(top.parts):
            yield absolute(top).parent


def _own_config(
    study: Study, config: Config, places: Places, needs: dict[Path, list[str]]
) -> dict[str, Any]:
    name = study.name.removesuffix("-rehearsal") if config.rehearse else study.name
    whole = config.model_dump(mode="json", exclude_defaults=True, by_alias=True)
    settings = whole["studies"][name]
    named = {word.strip().lower() for word in _words(settings)}
    named |= {device.lower() for device in study.devices}
    own: dict[str, Any] = {"run": [name]}
    own |= {key: whole[key] for key in ("runtime", "rehearse", "trace") if key in whole}
    for section in ("devices", "datasets", "networks"):
        own[section] = {key: v for key, v in whole.get(section, {}).items() if key.lower() in named}
    for network, entry in own["networks"].items():
        if any(Path(pattern).expanduser().is_absolute() for pattern in entry.get("files", [])):
            entry["files"] = [str(file) for file in needs if network in needs[file]]
    own["networks"] = {name: _moved(entry, places) for name, entry in own["networks"].items()}
    for entry in own["datasets"].values():
        entry |= places.rewritten({key: entry[key] for key in entry.keys() - {"path"}})
    whole.get("images", {}).pop("locks", None)  # the recipe has those that were used
    own["images"] = places.rewritten(whole.get("images", {}))
    return {key: value for key, value in own.items() if value} | {"studies": {name: settings}}


def _moved(network: dict[str, Any], places: Places) -> dict[str, Any]:
    """A command goes word by word, as a path in it may hold spaces."""
    if "command" in network:
        network = network | {"command": shlex.split(written := network["command"])}
    moved: dict[str, Any] = places.rewritten(each_text(network, with_home))
    moved |= {key: each_text(moved[key], without_home) for key in _IN_SPECS if key in moved}
    if words := moved.get("command"):
        moved["command"] = written if words == network["command"] else shlex.join(words)
    return moved


def _words(value: Any) -> Iterator[str]:
    """All the text in a study's settings, among which are the names of all that it uses."""
    if isinstance(value, str):
        yield value
    parts: Iterable[Any] = value if isinstance(value, list) else ()
    for part in [*value, *value.values()] if isinstance(value, dict) else parts:
        yield from _words(part)


def _origins(study: Study) -> Iterator[tuple[str, DataOrigin]]:
    users: dict[DataSpec, dict[str, None]] = {}
    by_name: dict[str, DataSpec] = {}
    for spec in study.specs:
        data = by_name.setdefault(spec.data.name, spec.data)
        users.setdefault(data, {})[spec.cell.network] = None
    for data, networks in users.items():
        entry, builtin = study.datasets.get(data.name), BUILTINS.get(data.name)
        if entry:
            yield data.name, DataOrigin(entry.path or "synthetic", data.digest, {}, list(networks))
        elif builtin:
            downloads = {f"{file.mirrors[0]}{file.file}": file.sha256 for file in builtin.downloads}
            yield data.name, DataOrigin("built in", data.digest, downloads, list(networks))

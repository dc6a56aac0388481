"""A network's entry in the config as a spec, whichever kind it is."""

import hashlib
import os
import shlex
import shutil
from collections.abc import Collection
from contextlib import chdir
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from trainmark.machine.git import commit_named
from trainmark.networks.catalog import BUILTIN
from trainmark.spec.cell import AXES, Framework
from trainmark.spec.commands import COUNTS, OF_NODES, placeholders
from trainmark.spec.errors import UserError, suggestion
from trainmark.spec.home import without_home
from trainmark.spec.metrics import NATIVE_SCORES
from trainmark.spec.run import ALL_REDUCE, Library, NetworkSpec
from trainmark.spec.secrets import revealed
from trainmark.study import hub
from trainmark.study.config import Network
from trainmark.study.sources import (
    digest_of,
    following_imports,
    identify_with_files,
    named_files,
    names_in,
)
from trainmark.watcher.fixes import EXPERIMENTS, FIXES, NUMBERED

LIBRARIES: tuple[Library, ...] = ("transformers", "timm", "torchvision")
KNOWN = (*BUILTIN, ALL_REDUCE)
_OF_PYTORCH = {"torch", "lightning", "pytorch_lightning", *LIBRARIES}
WORKING_TREE = "."
_SHELL = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1"}


@dataclass(frozen=True)
class Identified:
    spec: NetworkSpec
    source: Path | None = None  # what a worker loads it from
    files: list[Path] = field(default_factory=list)  # the user's own that its digest covers
    framework: Framework | None = None  # if it has only one
    directory: Path | None = None  # in which a command starts


def identified(name: str, network: Network | None, cache: Path, weights: bool = True) -> Identified:
    """`network` is None for a built-in one that the config does not list."""
    if network is None:
        return _builtin(name, NetworkSpec())
    if network.command:
        return _command(network.command, network)
    if network.source and network.source.strip() == ALL_REDUCE:
        return _builtin(ALL_REDUCE, NetworkSpec(builtin=ALL_REDUCE, args=dict(network.args)))
    found = _source(network) if network.source else _of_a_library(network, cache, weights)
    if network.task == "classification":
        return found
    if network.loss or network.metric:
        raise UserError(f"{network.task} has its own loss and metric. Remove those keys.")
    return replace(found, spec=replace(found.spec, task=network.task, metric="loss"))


def _builtin(name: str, spec: NetworkSpec) -> Identified:
    if name == ALL_REDUCE:
        return Identified(spec, framework="torch")
    has_twin = BUILTIN[name].has_twin and {spec.loss, spec.metric} <= {None, *NATIVE_SCORES}
    return Identified(replace(spec, native=has_twin))


def _source(network: Network) -> Identified:
    spec, source, files = identify_with_files(network)
    if spec.builtin:
        return replace(_builtin(spec.builtin, spec), files=files)
    if not spec.function:
        return Identified(spec, source, files)
    imported, bound = names_in(files)
    is_pytorch = bool(imported & _OF_PYTORCH) and not _uses_keras(imported)
    # A loss or a metric that only Keras has keeps a module on the way through Keras.
    native = is_pytorch and {spec.loss, spec.metric} <= {None, *NATIVE_SCORES, *bound}
    return Identified(replace(spec, native=native), source, files, "torch" if is_pytorch else None)


def _uses_keras(imported: set[str]) -> bool:
    return any("keras" in name or name == "tensorflow" for name in imported)


def _of_a_library(network: Network, cache: Path, weights: bool) -> Identified:
    library = next(library for library in LIBRARIES if getattr(network, library))
    name, files = getattr(network, library).strip(), named_files(network.files)
    folder, digests = None, list[str]()
    if library == "transformers" and Path(name).expanduser().is_dir():
        folder = Path(name).expanduser().absolute()
        wanted = ["config.json", *(["*.safetensors"] if network.pretrained and weights else [])]
        if missing := [pattern for pattern in wanted if not any(folder.glob(pattern))]:
            raise UserError(f"transformers: {folder} has no {missing[0]}. Use save_pretrained.")
        wanted += hub.PROCESSORS if network.pretrained else ()
        files += sorted(file for pattern in wanted for file in folder.glob(pattern))
    elif library == "transformers" or (network.pretrained and weights):
        folder, digests = hub.fetched(library, name, network.pretrained, cache, weights)
    digests += [digest_of(files)] if files else []
    spec = NetworkSpec(
        args=dict(network.args),
        loss=network.loss,
        metric=network.metric,
        digest=hashlib.sha256(" ".join(digests).encode()).hexdigest() if digests else None,
        pixels=network.pixels,
        library=library,
        model=None if library == "transformers" else name,
        pretrained=network.pretrained,
        lora=with_lora(network.lora, {}),
        native=True,
    )
    return Identified(spec, folder, files, "torch")


def with_lora(own: dict[str, Any] | None, varied: dict[str, Any]) -> dict[str, Any] | None:
    """A rank of 0 or null stands for no adapters, so that one axis can hold full fine-tuning."""
    settings = (own or {}) | varied
    if (own is None and not varied) or settings.get("r", 1) in (0, None):
        return None
    if type(rank := settings.get("r", 1)) is not int or rank < 0:
        raise UserError(f"lora.r: {rank!r} is no rank. Use a whole number, or 0 for no adapters.")
    return {name: value for name, value in settings.items() if value is not None}


def _command(command: str, network: Network) -> Identified:
    arguments = arguments_of(command)
    directory = Path(network.directory or "").expanduser().absolute()
    if not directory.is_dir():
        raise UserError(f"directory: there is no folder {directory}.")
    with chdir(directory):
        scripts = scripts_in(arguments) if network.commit in (None, WORKING_TREE) else []
    files = list(dict.fromkeys([*scripts, *named_files(network.files)]))
    imported, _ = names_in(files)
    framework: Framework = "torch"
    if not imported & _OF_PYTORCH:
        framework = (
            "jax" if "jax" in imported else "tensorflow" if _uses_keras(imported) else "torch"
        )
    spec = NetworkSpec(
        args=dict(network.args),
        command=arguments,
        digest=digest_of(files),
        fixes=tuple(map(_checked_fix, network.fixes)),
        split=network.split,
        as_called=network.environment == "caller",
    )
    if network.commit and network.commit != WORKING_TREE:
        spec = replace(spec, commit=commit_named(network.commit, directory))
    if network.python:
        spec = replace(spec, python=without_home(interpreter_at(revealed(network.python))))
    return Identified(spec, None, files, framework, directory)


def _checked_fix(asked: str) -> str:
    name, equals, number = asked.partition("=")
    if name not in (known := (*FIXES, *EXPERIMENTS)):
        raise UserError(f"fixes: there is no fix '{name}'. {suggestion(name, known)}")
    if name in NUMBERED and not (number.isdecimal() and int(number)):
        raise UserError(f"fixes: {name} needs a number above 0, as in {name}=4.")
    if equals and name not in NUMBERED:
        raise UserError(f"fixes: {name} takes no value.")
    return asked


def interpreter_at(written: str) -> str:
    """A path, an environment's folder or a name on PATH. Its links stay, as a virtualenv is one."""
    path = Path(written).expanduser()
    if not (
        found := shutil.which(str(path / "bin/python" if path.is_dir() else path))
        or shutil.which(written)
    ):
        raise UserError(
            f"python: {written} cannot be run. Give the path of an environment's bin/python."
        )
    return os.path.abspath(found)  # noqa: PTH100


def arguments_of(command: str) -> tuple[str, ...]:
    try:
        arguments = tuple(shlex.split(command))
    except ValueError as error:
        raise UserError(f"command: {str(error).lower()}.") from error
    if not arguments:
        raise UserError("command: it is empty.")
    if operator := next((word for word in arguments if word in _SHELL), None):
        raise UserError(f"command: no shell runs it, so '{operator}' cannot work. Use a script.")
    if "=" in arguments[0]:
        raise UserError(f"command: no shell runs it. Start it with `env {arguments[0]}`.")
    return arguments


def scripts_in(arguments: tuple[str, ...]) -> list[Path]:
    """With what they import. Other files may be ones that it writes, so `files` names those."""
    is_code = [False, *(word == "-c" for word in arguments)]
    arguments = tuple(
        revealed(w) for w, skip in zip(arguments, is_code, strict=False) if not (skip and " " in w)
    )
    modules = [word for flag, word in pairwise(arguments) if flag == "-m"]
    stems = [Path(*module.split(".")).absolute() for module in modules if module.strip(".")]
    found = [path for stem in stems for path in (stem.with_suffix(".py"), stem / "__main__.py")]
    found += [Path(w).expanduser().absolute() for w in arguments if w.endswith((".py", ".sh"))]
    first = next((word for word in arguments if word.endswith(".py")), None)
    is_a_path = first and "=" not in first and not placeholders([first])
    if first and is_a_path and not Path(first).expanduser().is_file():
        raise UserError(f"command: there is no file {first}. Paths start at the working folder.")
    files = (
        following_imports([p], p.parent) if p.suffix == ".py" else [p] for p in found if p.is_file()
    )
    return list(dict.fromkeys(file for each in files for file in each))


def check_placeholders(
    arguments: tuple[str, ...], args: Collection[str], varied: Collection[str]
) -> None:
    """An axis that the script is never told of would give cells that differ only in name."""
    used, known = placeholders(map(revealed, arguments)), [*args, *AXES, *COUNTS, *OF_NODES]
    for name in sorted(used - set(known)):
        raise UserError(f"command: {{{name}}} has no value. {suggestion(name, known)}")
    if "replica_batch" in used:
        used.add("batch")
    for name in sorted({*args, *varied} - used):
        raise UserError(f"command: it never gets '{name}'. Add {{{name}}} to it, or remove that.")

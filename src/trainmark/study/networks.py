"""A network's entry in the config as a spec, whichever kind it is."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainmark.networks.catalog import BUILTIN
from trainmark.spec.cell import Framework
from trainmark.spec.errors import UserError
from trainmark.spec.metrics import NATIVE_SCORES
from trainmark.spec.run import ALL_REDUCE, Library, NetworkSpec
from trainmark.study import commands, hub
from trainmark.study.config import Network
from trainmark.study.source_files import names_in
from trainmark.study.sources import digest_of, identify_with_files, named_files

LIBRARIES: tuple[Library, ...] = ("transformers", "timm", "torchvision")
KNOWN = (*BUILTIN, ALL_REDUCE)
_OF_PYTORCH = {"torch", "lightning", "pytorch_lightning", *LIBRARIES}


@dataclass(frozen=True)
class Identified:
    spec: NetworkSpec
    source: Path | None = None  # what a worker loads it from
    files: list[Path] = field(default_factory=list)  # the user's own that its digest covers
    framework: Framework | None = None  # if it has only one


def identified(name: str, network: Network | None, cache: Path) -> Identified:
    """`network` is None for a built-in one that the config does not list."""
    if network is None:
        return _builtin(name, NetworkSpec())
    if network.command:
        return _command(network.command, network)
    if network.source and network.source.strip() == ALL_REDUCE:
        return _builtin(ALL_REDUCE, NetworkSpec(builtin=ALL_REDUCE, args=dict(network.args)))
    found = _source(network) if network.source else _of_a_library(network, cache)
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


def _of_a_library(network: Network, cache: Path) -> Identified:
    library = next(library for library in LIBRARIES if getattr(network, library))
    name, files = getattr(network, library).strip(), named_files(network.files)
    folder, digests = None, list[str]()
    if library == "transformers" and Path(name).expanduser().is_dir():
        folder = Path(name).expanduser().absolute()
        wanted = ["config.json", *(["*.safetensors"] if network.pretrained else [])]
        if missing := [pattern for pattern in wanted if not any(folder.glob(pattern))]:
            raise UserError(f"transformers: {folder} has no {missing[0]}. Use save_pretrained.")
        wanted += hub.PROCESSORS if network.pretrained else ()
        files += sorted(file for pattern in wanted for file in folder.glob(pattern))
    elif library == "transformers" or network.pretrained:
        folder, digests = hub.fetched(library, name, network.pretrained, cache)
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
        native=True,
    )
    return Identified(spec, folder, files, "torch")


def _command(command: str, network: Network) -> Identified:
    arguments = commands.arguments_of(command)
    files = list(dict.fromkeys([*commands.scripts_in(arguments), *named_files(network.files)]))
    imported, _ = names_in(files)
    framework: Framework = "torch"
    if not imported & _OF_PYTORCH:
        framework = (
            "jax" if "jax" in imported else "tensorflow" if _uses_keras(imported) else "torch"
        )
    spec = NetworkSpec(args=dict(network.args), command=arguments, digest=digest_of(files))
    return Identified(spec, None, files, framework)

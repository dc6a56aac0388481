"""Finding and identifying a user's network, without running any of its code."""

import ast
import hashlib
import sys
from dataclasses import replace
from glob import glob
from importlib.machinery import PathFinder
from pathlib import Path

from trainmark.networks.catalog import BUILTIN
from trainmark.spec.errors import UserError, suggestion
from trainmark.spec.files import file_digest
from trainmark.spec.run import NetworkSpec
from trainmark.study.config import Network
from trainmark.study.source_files import following_imports, parsed, read_by, with_imports

_APPLICATIONS = ("keras.applications.", "keras.applications:")


def identify(network: Network) -> tuple[NetworkSpec, Path | None]:
    """The network's spec, and the file or package that a worker must be able to read."""
    return identify_with_files(network)[:2]


def identify_with_files(network: Network) -> tuple[NetworkSpec, Path | None, list[Path]]:
    """And every file that the spec's digest covers."""
    source, named = str(network.source).strip(), named_files(network.files)
    spec = NetworkSpec(
        args=dict(network.args), loss=network.loss, metric=network.metric, pixels=network.pixels
    )
    top: Path | None = None
    code: list[Path] = []
    if source in BUILTIN:
        spec = replace(spec, builtin=source)
    elif source.startswith(_APPLICATIONS):
        spec = replace(spec, application=source[len(_APPLICATIONS[0]) :])
    elif source.endswith(".keras"):
        spec, top = replace(spec, saved=True), _existing_file(source)
        if not named:
            return replace(spec, digest=file_digest(top)), top, [top]
        named.append(top)
    else:
        function, top, code = _code_of(source)
        spec = replace(spec, function=function)
    files = list(
        dict.fromkeys(
            [*code, *(read_by(code) if top and "site-packages" not in top.parts else []), *named]
        )
    )
    return replace(spec, digest=digest_of(files) if files else None), top, files


def _code_of(source: str) -> tuple[str, Path, list[Path]]:
    place, _, function = source.rpartition(":")
    if source.endswith(".py"):
        place, function = source, "build"
    if not place or not function.isidentifier():
        raise UserError(
            f"source: '{source}' is none of FILE.py:FUNCTION, MODULE:FUNCTION, FILE.keras, "
            "keras.applications.NAME or a built-in network. Use one of these forms."
        )
    if place.endswith(".py"):
        path = _existing_file(place)
        _check_defines(path, function)
        return function, path, with_imports(path)
    top = _top_of_module(place)
    code = sorted(top.rglob("*.py")) if top.is_dir() else [top]
    # What an installed package imports is the image's business, and far too much to read.
    is_local = top.parent == Path.cwd()
    return f"{place}:{function}", top, following_imports(code, top.parent) if is_local else code


def named_files(names: list[str]) -> list[Path]:
    files = []
    for name in names:
        path = Path(name).expanduser().absolute()
        matches = [path] if path.exists() else sorted(map(Path, glob(str(path), recursive=True)))  # noqa: PTH207
        inside = (file for match in matches for file in [match, *sorted(match.rglob("*"))])
        if not (found := [f for f in inside if f.is_file() and "__pycache__" not in f.parts]):
            raise UserError(f"files: there is no file {path}. Paths start at the working folder.")
        files += found
    return files


def _existing_file(written: str) -> Path:
    path = Path(written).expanduser().absolute()
    if not path.is_file():
        raise UserError(f"source: there is no file {path}. Paths start at the working folder.")
    return path


def _top_of_module(module: str) -> Path:
    found = PathFinder.find_spec(module.partition(".")[0], [str(Path.cwd()), *sys.path])
    if found is None:
        raise UserError(f"source: there is no module '{module}'. Install it, or name a .py file.")
    return Path(next(iter(found.submodule_search_locations or [str(found.origin)])))


def _check_defines(path: Path, function: str) -> None:
    nodes = list(ast.walk(parsed(path)))
    defined = [node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    bound = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    bound |= {node.id for node in nodes if isinstance(node, ast.Name)}
    if function not in defined and not bound & {function, "*"}:
        hint = suggestion(function, defined) if defined else "Define it."
        raise UserError(f"source: {path} has no function '{function}'. {hint}")


def digest_of(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        if path.suffix != ".py":
            digest.update(bytes.fromhex(file_digest(path)))
            continue
        code = path.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
        digest.update(hashlib.sha256(code).digest())
    return digest.hexdigest()

"""Finding and identifying a user's network, without running any of its code."""

import ast
import hashlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from importlib.machinery import PathFinder
from pathlib import Path

from trainmark.networks.catalog import BUILTIN
from trainmark.spec.errors import UserError, suggestion
from trainmark.spec.files import file_digest
from trainmark.spec.run import NetworkSpec
from trainmark.study.config import Network

_APPLICATIONS = ("keras.applications.", "keras.applications:")


def identify(network: Network) -> tuple[NetworkSpec, Path | None]:
    """The network's spec, and the file or package that a worker must be able to read."""
    source = network.source.strip()
    spec = NetworkSpec(args=dict(network.args), loss=network.loss, metric=network.metric)
    if source in BUILTIN:
        return replace(spec, builtin=source), None
    if source.startswith(_APPLICATIONS):
        return replace(spec, application=source[len(_APPLICATIONS[0]) :]), None
    if source.endswith(".keras"):
        path = _existing_file(source)
        return replace(spec, saved=True, digest=file_digest(path)), path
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
        return replace(spec, function=function, digest=_code_digest(with_imports(path))), path
    top = _top_of_module(place)
    files = sorted(top.rglob("*.py")) if top.is_dir() else [top]
    return replace(spec, function=f"{place}:{function}", digest=_code_digest(files)), top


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


def _parsed(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), str(path))
    except SyntaxError as error:
        raise UserError(f"source: {path}, line {error.lineno}: {error.msg}.") from error


def _check_defines(path: Path, function: str) -> None:
    nodes = list(ast.walk(_parsed(path)))
    defined = [node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    bound = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    bound |= {node.id for node in nodes if isinstance(node, ast.Name)}
    if function not in defined and not bound & {function, "*"}:
        hint = suggestion(function, defined) if defined else "Define it."
        raise UserError(f"source: {path} has no function '{function}'. {hint}")


def with_imports(path: Path) -> list[Path]:
    """The file and those beside it that it imports, since editing any changes the network."""
    files = [path]
    for file in files:
        for name in _imported_names(file):
            beside = [path.with_name(f"{name}.py"), *sorted(path.with_name(name).rglob("*.py"))]
            files += [other for other in beside if other.is_file() and other not in files]
    return files


def _imported_names(path: Path) -> Iterator[str]:
    for node in ast.walk(_parsed(path)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _code_digest(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        code = path.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
        digest.update(hashlib.sha256(code).digest())
    return digest.hexdigest()

"""Finding and identifying a user's network and the files that it reads, without running it."""

import ast
import hashlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from glob import glob
from importlib.machinery import PathFinder
from pathlib import Path

from trainmark.networks.catalog import BUILTIN
from trainmark.spec.errors import UserError, suggestion
from trainmark.spec.files import file_digest
from trainmark.spec.run import NetworkSpec
from trainmark.study.config import Network

_APPLICATIONS = ("keras.applications.", "keras.applications:")
_READS = re.compile(r"open|read\w*|load\w*|\w*_load|genfromtxt|fromfile|from_\w+|run_path")
_IMPORTS = ("import_module", "__import__")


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


def parsed(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), str(path))
    except SyntaxError as error:
        raise UserError(f"source: {path}, line {error.lineno}: {error.msg}.") from error


def with_imports(path: Path) -> list[Path]:
    """The file and the user's others that it imports, since editing any changes the network."""
    files = following_imports([path], path.parent)
    for file in files:
        parsed(file)
    return files


def following_imports(files: list[Path], home: Path) -> list[Path]:
    """Imports are looked for in `home`, and in any folder that the code puts on sys.path."""
    found, folders = dict.fromkeys(files), {home: None}
    for file in (queue := list(files)):
        code = _Code(file)
        folders |= dict.fromkeys(code.added_to_the_path())
        for top in (folder / name for name in code.imported() for folder in folders):
            for other in (top.with_name(f"{top.name}.py"), *sorted(top.rglob("*.py"))):
                if other not in found and other.is_file():
                    found[other] = None
                    queue.append(other)
    return list(found)


def read_by(files: list[Path]) -> list[Path]:
    """Those that a reading call names in plain text, from beside the code or the working folder."""
    return sorted({path for file in files for path in _Code(file).read()} - set(files))


def names_in(files: list[Path]) -> tuple[set[str], set[str]]:
    """The top-level packages that these files import, and the names that they define."""
    codes = [_Code(file) for file in files if file.suffix == ".py"]
    nodes = [node for code in codes for node in code.nodes]
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    defined |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    defined |= {name for code in codes for name in code.bound}
    return {name for code in codes for name in code.imported()}, defined


class _Code:
    def __init__(self, path: Path) -> None:
        self.path, self.nodes = path, list[ast.AST]()
        with suppress(UserError):  # a package may hold a broken file that nothing imports
            self.nodes += ast.walk(parsed(path))
        self.calls = [node for node in self.nodes if isinstance(node, ast.Call)]
        self.bound: dict[str, list[ast.AST]] = defaultdict(list)
        for node in self.nodes:
            if isinstance(node, ast.Assign):
                self.bound[ast.unparse(node.targets[0])].append(node.value)
            elif isinstance(node, ast.AnnAssign) and node.value:
                self.bound[ast.unparse(node.target)].append(node.value)
            elif isinstance(node, ast.arguments):
                for name, value in zip(node.args[::-1], node.defaults[::-1], strict=False):
                    self.bound[name.arg].append(value)

    def imported(self) -> Iterator[str]:
        names = [
            text for call in self.calls if _name(call) in _IMPORTS for text in self._texts(call)
        ]
        for node in self.nodes:
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.append(node.module)
        return filter(str.isidentifier, (name.partition(".")[0] for name in names))

    def added_to_the_path(self) -> Iterator[Path]:
        for call in self.calls:
            if ast.unparse(call.func) in ("sys.path.append", "sys.path.insert"):
                yield from filter(Path.is_dir, self._places(call))

    def read(self) -> Iterator[Path]:
        for call in self.calls:
            if _READS.fullmatch(_name(call)) and not self._writes(call):
                yield from filter(Path.is_file, self._places(call))

    def _writes(self, call: ast.Call) -> bool:
        return any(re.fullmatch(r"[wax][bt+]*|r[bt]?\+b?", text) for text in self._texts(call))

    def _places(self, call: ast.Call) -> Iterator[Path]:
        """Each run of its texts is tried as the parts of one path."""
        texts = [t for t in self._texts(call) if 0 < len(t) < 200 and t.isprintable()][:8]
        for start in range(len(texts)):
            for end in range(start + 1, len(texts) + 1):
                written = Path(*texts[start:end])
                yield from ((base / written).resolve() for base in (self.path.parent, Path.cwd()))

    def _texts(self, node: ast.AST, seen: frozenset[str] = frozenset()) -> Iterator[str]:
        """In the order written, and through the names that stand for them."""
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.Name) and node.id not in seen and len(seen) < 3:
            for value in self.bound[node.id]:
                yield from self._texts(value, seen | {node.id})
        for child in ast.iter_child_nodes(node):
            yield from self._texts(child, seen)


def _name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")

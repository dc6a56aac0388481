"""The files that a network's code imports or reads, found without running it."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trainmark.spec.errors import UserError

_READS = re.compile(r"open|read\w*|load\w*|\w*_load|genfromtxt|fromfile|from_\w+|run_path")
_IMPORTS = ("import_module", "__import__")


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

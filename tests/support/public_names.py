"""The public names of trainmark with their parameters, and whether a listing of them still holds.

python tests/support/public_names.py            prints the listing of the trainmark that it imports
python tests/support/public_names.py - < NAMES  prints each line of NAMES that no longer holds
"""

import ast
import importlib
import inspect
import re
import sys
from functools import reduce
from pathlib import Path


def found(name):
    module, _, inside = name.partition(":")
    return reduce(getattr, filter(None, inside.split(".")), importlib.import_module(module))


def signature(value):
    if inspect.isclass(value) and hasattr(value, "model_fields"):  # pydantic builds it lazily
        value.model_rebuild()
    try:
        return inspect.signature(value)
    except (TypeError, ValueError):  # a property, or a class that only extends a built-in one
        return None


def parameters(value):
    """Such as `(path, folder=, *, stored)`, where `=` marks an optional one."""
    if (known := signature(value)) is None:
        return ""
    bare = [
        one.replace(annotation=one.empty, default=one.empty if one.default is one.empty else 0)
        for one in known.parameters.values()
    ]
    return str(inspect.Signature(bare)).replace("=0", "=")


def defined(body, inside=""):
    """Each public name that these statements define, and whether it is a function or a class."""
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
            yield inside + node.name, True
            if isinstance(node, ast.ClassDef):
                yield from defined(node.body, f"{inside}{node.name}.")
        elif isinstance(node, ast.Assign | ast.AnnAssign) and not inside:
            names = [
                part.id
                for part in ast.walk(node)
                if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)
                if part.col_offset < node.value.col_offset and part.lineno == node.lineno
            ]
            if names == ["__all__"]:
                names = ast.literal_eval(node.value)
            if not ast.unparse(node.value).startswith("TypeVar"):
                yield from ((n, False) for n in names if n[0] != "_" or n == "__version__")


def listing():
    package = Path(found("trainmark").__file__).parent
    for path in sorted(package.rglob("*.py")):
        parts = path.relative_to(package.parent).with_suffix("").parts
        if parts[-1] != "__main__":
            yield (module := ".".join(parts).removesuffix(".__init__"))
            for name, called in dict(defined(ast.parse(path.read_text()).body)).items():
                name = f"{module}:{name}"
                yield name + (parameters(found(name)) if called else "")


def check_calls(released, now):
    """Raises TypeError unless each way to call the released signature means the same today."""
    if now is None:
        raise TypeError("it cannot be called")
    positional, by_name, required, keyword_only = [], [], [], False
    for word in filter(None, released.split(", ")):
        if word == "/":
            by_name.clear()
        elif word.startswith("*"):
            keyword_only = True
        else:
            by_name.append(name := word.rstrip("="))
            positional += [] if keyword_only else [name]
            required += [] if word.endswith("=") else [name]
    if (first := list(now.parameters)[: len(positional)]) != positional:
        raise TypeError(f"its parameters start with {first}")
    if re.search(r"\*\w+$", released) and "**" not in released:
        now.bind(*positional, "one more", "and another")
    unnamed = [name for name in positional if name not in by_name]
    now.bind(*positional, **{name: name for name in by_name if name not in positional})
    now.bind(*unnamed, **dict.fromkeys(by_name))
    now.bind(*unnamed, **{name: name for name in required if name not in unnamed})


def broken(lines):
    for line in lines:
        name, called, released = line.removesuffix(")").partition("(")
        try:
            value = found(name)
            if called:
                check_calls(released, signature(value))
        except (ImportError, AttributeError, TypeError) as error:
            yield f"{line}: {error}"


if __name__ == "__main__":
    for line in broken(sys.stdin.read().splitlines()) if sys.argv[1:] else listing():
        print(line)

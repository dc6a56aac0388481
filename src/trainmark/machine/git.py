"""A user's git repository, and a commit of it in a work tree that leaves the repository alone."""

import os
import shutil
from itertools import islice
from pathlib import Path

from trainmark.machine.programs import ask
from trainmark.spec.errors import UserError

_MOST_LISTED = 2000  # files of an untracked folder. A larger one is linked as a whole
_MOST_COPIED_BYTES = 64 * 2**20
_NEVER_BROUGHT = {"__pycache__", ".snakemake", ".git"}


def checkout_of(folder: Path) -> Path | None:
    reply = ask(["git", "-C", str(folder), "rev-parse", "--show-toplevel"])
    return Path(reply.output) if reply.ok else None


def commit_named(name: str, folder: Path) -> str:
    if not checkout_of(folder):
        raise UserError(f"commit: {folder} is not in a git repository, or git is not installed.")
    question = ["rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}"]
    if not (reply := ask(["git", "-C", str(folder), *question])).ok:
        raise UserError(
            f"commit: this repository has no commit, branch or tag '{name}'. In a shallow clone, "
            "fetch it first."
        )
    return reply.output


def state_of(folder: Path) -> str | None:
    """The commit that the working tree is at, with `-dirty` if a tracked file differs from it."""
    git = ["git", "--no-optional-locks", "-C", str(folder)]
    if not (head := ask([*git, "rev-parse", "--verify", "--quiet", "HEAD"])).ok:
        return None
    changes = ask([*git, "status", "--porcelain", "--untracked-files=no"]).output
    return head.output + "-dirty" * bool(changes)


def make_tree(checkout: Path, commit: str, tree: Path) -> set[Path]:
    """Returns the untracked files and folders that it has brought along, as relative paths."""
    _check_out(checkout, commit, tree)
    listed = _git(checkout, "ls-files", "-z", "--others", "--directory").split("\0")
    entries = [each for name in filter(None, listed) for each in _entries(checkout / name)]
    brought, room = set(), _MOST_COPIED_BYTES
    for entry in sorted(entries, key=lambda each: each.lstat().st_size):
        place = tree / entry.relative_to(checkout)
        if os.path.lexists(place) or any(parent.is_file() for parent in place.parents):
            continue
        place.parent.mkdir(parents=True, exist_ok=True)
        room -= entry.lstat().st_size
        if entry.is_symlink():
            place.symlink_to(entry.resolve())
        elif entry.is_file() and room > 0 and os.access(entry, os.R_OK):
            shutil.copy2(entry, place)
        elif entry.is_dir() and not any(entry.iterdir()):
            place.mkdir()
        else:
            place.symlink_to(entry)
        brought.add(entry.relative_to(checkout))
    return brought


def _check_out(source: Path, commit: str, tree: Path) -> None:
    """A clone that borrows the objects. `git worktree` would write into the user's repository."""
    _git(source, "init", "--quiet", str(tree))
    common = source / _git(source, "rev-parse", "--git-common-dir")
    (tree / ".git/objects/info/alternates").write_text(f"{common / 'objects'}\n")
    if (common / "shallow").exists():
        shutil.copyfile(common / "shallow", tree / ".git/shallow")
    settings = ["-c", f"lfs.storage={common / 'lfs'}", "-c", f"core.hooksPath={os.devnull}"]
    _git(tree, *settings, "checkout", "--quiet", "--detach", commit)
    for entry in _git(tree, "ls-files", "-z", "--stage").split("\0"):
        about, _, name = entry.partition("\t")
        if about.startswith("160000 ") and (source / name / ".git").exists():  # a submodule
            _check_out(source / name, about.split()[1], tree / name)


def _entries(top: Path) -> list[Path]:
    """File by file, so that what the script writes beside them stays in the tree."""
    if top.name in _NEVER_BROUGHT:
        return []
    if top.is_symlink() or not top.is_dir() or (top / "pyvenv.cfg").exists():
        return [top]
    if not os.access(top, os.R_OK | os.X_OK):
        return []
    inside = list(islice(top.iterdir(), _MOST_LISTED + 1))
    if not inside or len(inside) > _MOST_LISTED:
        return [top]
    found: list[Path] = []
    for entry in inside:
        found += _entries(entry)
        if len(found) > _MOST_LISTED:
            return [top]
    return found


def _git(folder: Path, *arguments: str) -> str:
    # A git hook or a CI job may have set these for the user's own repository.
    ours = {
        k: v
        for k, v in os.environ.items()
        if not k.startswith(("GIT_DIR", "GIT_INDEX", "GIT_WORK"))
    }
    reply = ask(["git", "-C", str(folder), *arguments], seconds=1800, environment=ours)
    if not reply.ok:
        raise UserError(f"The commit could not be checked out: {reply.errors.splitlines()[-1]}")
    return reply.output

"""The words, variables and folder with which a user's script is started."""

import json
import os
import shlex
import shutil
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from trainmark.job import Job
from trainmark.machine.git import checkout_of, make_tree
from trainmark.paths import PACKAGE
from trainmark.spec.commands import filled_in
from trainmark.spec.errors import UserError
from trainmark.watcher.channel import VARIABLE, Settings

_PYTHONS = ("python", "python3")
_LAUNCHERS = (*_PYTHONS, "torchrun", "accelerate", "deepspeed")
# With these, Lightning and others expect SLURM to have started each rank, and start none.
_OF_SLURMS_TASKS = ("NTASKS", "NTASKS_PER_NODE", "NPROCS", "PROCID", "LOCALID")


@dataclass(frozen=True)
class Rendezvous:
    """Where the ranks of several nodes meet."""

    node_rank: int = 0
    master_addr: str = "127.0.0.1"
    master_port: int = 29500


@dataclass(frozen=True)
class Start:
    arguments: list[str]
    environment: dict[str, str]
    directory: Path
    checkout: Path | None = None  # of which `tree` is one commit
    tree: Path | None = None
    untracked: set[Path] = field(default_factory=set)

    def in_the_checkout(self, path: Path) -> Path | None:
        """The user's file that this one stands for. None if the commit settles what it holds."""
        if not (self.tree and self.checkout and path.is_relative_to(self.tree)):
            return path
        inside = path.relative_to(self.tree)
        return self.checkout / inside if self.untracked & {inside, *inside.parents} else None


def start_of(job: Job, threads: int, place: Rendezvous, **settings: object) -> Start:
    """`settings` are the watcher's. Its `folder` gets all that is needed to start."""
    spec, folder = job.spec, Path(str(settings["folder"]))
    arguments, directory = filled_in(spec, asdict(place)), Path.cwd()
    checkout, tree, untracked = None, None, set[Path]()
    if spec.network.commit:
        if not (checkout := checkout_of(directory)):
            raise UserError("A commit needs git and its repository, so it runs only on the host.")
        untracked = make_tree(
            checkout, spec.network.commit, tree := folder / "tree" / checkout.name
        )
        directory = tree / directory.relative_to(checkout)
        directory.mkdir(parents=True, exist_ok=True)
        arguments = [word.replace(f"{checkout}/", f"{tree}/") for word in arguments]
        settings |= {"checkout": str(checkout), "tree": str(tree)}
    settings |= {"fixes": list(spec.network.fixes), "split": spec.network.split}
    environment = _variables(job, threads, place) | spec.cell.environment
    environment |= {VARIABLE: json.dumps(asdict(Settings(**settings))), "PWD": str(directory)}  # type: ignore[arg-type]
    if settings.get("seed") is not None:
        environment["PYTHONHASHSEED"] = "0"  # or a vocabulary made from a set would vary
    _put_watcher_first(environment, folder, spec.network.python)
    return Start(arguments, environment, directory, checkout, tree, untracked)


def _variables(job: Job, threads: int, place: Rendezvous) -> dict[str, str]:
    shape, variables = job.spec.shape, dict(os.environ)
    folders = [variables.get("PATH", os.defpath)]
    if job.spec.network.as_called:
        variables = {k: v for k, v in (variables | job.callers_variables).items() if v is not None}
    else:
        variables["OMP_NUM_THREADS"] = str(max(1, threads // (shape.replicas or 1)))
        folders.insert(0, str(Path(sys.executable).parent))
    if python := job.spec.network.python:
        folders.insert(0, str(Path(python).parent))
    variables["PATH"] = os.pathsep.join(folders)
    for name in _OF_SLURMS_TASKS:
        variables.pop(f"SLURM_{name}", None)
    if shape.nodes > 1:
        named = {name.upper(): str(value) for name, value in asdict(place).items()}
        variables |= named | {f"PET_{name}": value for name, value in named.items()}
        variables["PET_NNODES"] = str(shape.nodes)  # torchrun reads its options from these
        if shape.replicas == 1:
            variables |= {
                "RANK": str(place.node_rank),
                "WORLD_SIZE": str(shape.nodes),
                "LOCAL_RANK": "0",
            }
    return variables


def _put_watcher_first(environment: dict[str, str], folder: Path, interpreter: str | None) -> None:
    """A wrapper may set PYTHONPATH afresh, so the programs on PATH put the watcher back too."""
    site, shims = folder / "site", folder / "bin"
    for each in (site, shims):
        each.mkdir()
    (site / PACKAGE.name).symlink_to(PACKAGE)
    (site / "sitecustomize.py").symlink_to(PACKAGE / "watcher/sitecustomize.py")
    for name in _LAUNCHERS:
        found = shutil.which(name, path=environment["PATH"])
        if program := (interpreter if name in _PYTHONS else None) or found:
            (shims / name).write_text(
                f"#!/bin/sh\nexport PYTHONPATH={shlex.quote(str(site))}"
                f'"${{PYTHONPATH:+:$PYTHONPATH}}"\nexec {shlex.quote(program)} "$@"\n'
            )
            (shims / name).chmod(0o700)
    for variable, first in (("PYTHONPATH", site), ("PATH", shims)):
        environment[variable] = os.pathsep.join(
            filter(None, [str(first), environment.get(variable)])
        )

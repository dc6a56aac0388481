"""Commands as a study, run through the same workflow as any other."""

import json
import re
import shlex
import signal
import subprocess
from contextlib import chdir
from datetime import datetime
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from trainmark.analysis.labels import one_line
from trainmark.analysis.load import STATUSES
from trainmark.analysis.summary import Row, Summary
from trainmark.machine.gpus import find_gpus
from trainmark.machine.programs import die_with_parent
from trainmark.paths import ASSETS, CONFIG_FILE, StudyFolder
from trainmark.plan.resolve import resolve_studies
from trainmark.records.manifest import OF_COMMANDS, read_manifest
from trainmark.report.outputs import read_summary
from trainmark.spec.commands import as_plain_text
from trainmark.spec.errors import UserError
from trainmark.study.load import load_config
from trainmark.study.networks import interpreter_at
from trainmark.tools.scripts.options import Effort
from trainmark.workflow.starter import RUN_COMMAND

DEFAULT_BUDGET_MINUTES = 5.0
PATIENCE_S = 30.0
_NO_BUDGET_MINUTES = 1e6
_DEVICE = "here"
_ONLY_A_SHELL_READS = re.compile(r"[|&;<>()$`*?~\n]|^\s*\w+=")
_QUOTED = re.compile(r"'[^']*'|\"[^\"$`]*\"")


class Variant(NamedTuple):
    name: str
    command: str
    commit: str = ""
    python: str = ""
    fixes: tuple[str, ...] = ()
    split: bool = False


def new_folder(into: Path | None, tool: str) -> StudyFolder:
    """By default a new one, since a package may have changed since the last time."""
    if into is None:
        stem = f"results/{tool}-{datetime.now():%Y%m%d-%H%M%S}"
        paths = (Path(f"{stem}-{n}" if n > 1 else stem) for n in count(1))
        into = next(path for path in paths if not path.exists())
    folder = StudyFolder(into.expanduser())
    if folder.manifest.exists():
        if read_manifest(folder).description != OF_COMMANDS:
            raise UserError(f"--into: {into} holds another study. Name a new folder.")
    elif folder.root.is_file() or any(each.name[0] != "." for each in folder.root.glob("*")):
        raise UserError(f"--into: {into} is not empty. Name a new folder.")
    return folder


def measure(
    variants: list[Variant], folder: StudyFolder, effort: Effort, **settings: Any
) -> Summary:
    """Snakemake works in a scratch folder, so it reads and leaves nothing in the user's."""
    with TemporaryDirectory(prefix="trainmark-") as scratch:
        root = folder.root.resolve()
        name = re.sub(r"[^A-Za-z0-9._-]", "-", root.name).lstrip("._-")[:60] or "commands"
        config = _config(name, variants, effort, settings)
        config["results"] = str(root.parent) if name == root.name else "."
        if name != root.name:
            Path(scratch, name).symlink_to(root)
        (path := Path(scratch, CONFIG_FILE)).parent.mkdir()
        path.write_text(json.dumps(config, ensure_ascii=False))
        _check(Path(scratch))
        _make(root)
        status = _run_workflow(Path(scratch))
    if status:
        again = f" To go on, add --into {shlex.quote(str(folder.root))}."
        raise UserError(f"the runs did not finish.{again if folder.runs.exists() else ''}")
    return read_summary(folder)


def _check(scratch: Path) -> None:
    """Before anything is written, and without the names that only the config has."""
    try:
        with chdir(scratch):
            resolve_studies(load_config())
    except UserError as error:
        raise UserError(
            re.sub(r"^((study|network) '[^']*'[,:] )+(command: )?", "", str(error))
        ) from error


def _make(root: Path) -> None:
    try:
        if not root.exists():
            root.mkdir(parents=True)
            (root / ".gitignore").write_text("*\n")  # or the user's checkout would have changed
    except OSError as error:
        raise UserError(
            f"{root} cannot be made: {error.strerror}. Name another with --into."
        ) from error


def rows_of(summary: Summary, variants: list[Variant]) -> list[tuple[str, Row]]:
    """In the order given, under names that hold no secret."""
    order = [*STATUSES, "pending"]
    found = []
    for network in map(_network_name, range(len(variants))):
        rows = (row for row in summary.rows if row.of.cell.network == network)
        best = min(rows, key=lambda row: order.index(row.of.status))
        found.append((one_line(summary.manifest.labels[network]), best))
    return found


def _network_name(number: int) -> str:
    return f"command-{number + 1}"


def _config(
    name: str, variants: list[Variant], effort: Effort, settings: dict[str, Any]
) -> dict[str, Any]:
    gpus = len(find_gpus().gpus)
    networks = {_network_name(n): _network(variant) for n, variant in enumerate(variants)}
    budget = effort.budget_minutes or (
        _NO_BUDGET_MINUTES if effort.repeats else DEFAULT_BUDGET_MINUTES
    )
    longest_s = min(max(60 * budget, 2 * PATIENCE_S), 1800)
    study = {
        "description": OF_COMMANDS,
        "grid": {"network": list(networks), "device": _DEVICE},
        "baseline": {"network": _network_name(0)} if len(networks) > 1 else None,
        "labels": {key: variant.name for key, variant in zip(networks, variants, strict=True)}
        | {_DEVICE: "this machine"},
        "seconds": effort.seconds,
        "repeats": effort.repeats or "auto",
        "budget_minutes": budget,
        "interleave": True,
        "keep_going": True,
        "stall_seconds": effort.stall_seconds or longest_s,
        "patience_seconds": effort.stall_seconds or PATIENCE_S,
        **settings,
    }
    return {
        "run": name,
        "runtime": "host",
        "devices": {_DEVICE: {"kind": "gpu", "replicas": gpus} if gpus else {"kind": "cpu"}},
        "networks": networks,
        "studies": {name: study},
    }


def _network(variant: Variant) -> dict[str, Any]:
    command = variant.command
    if _ONLY_A_SHELL_READS.search(_QUOTED.sub("", command)):
        command = shlex.join(["sh", "-c", command])
    return {
        "command": as_plain_text(command),
        "directory": str(Path.cwd()),
        "environment": "caller",
        "fixes": list(variant.fixes),
        "split": variant.split,
        "commit": variant.commit or None,
        "python": interpreter_at(variant.python) if variant.python else None,
    }


def _run_workflow(scratch: Path) -> int:
    """Ctrl-C reaches it from the terminal, and it stops its runs before it ends."""
    arguments = ["--snakefile", str(ASSETS / "Snakefile"), "--directory", str(scratch)]
    arguments += ["--workflow-profile", str(ASSETS / "profiles/default")]
    with subprocess.Popen(
        [*RUN_COMMAND, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: die_with_parent(signal.SIGINT),
    ) as workflow:
        before = signal.signal(signal.SIGTERM, lambda *_: workflow.send_signal(signal.SIGINT))
        try:
            while True:
                try:
                    return workflow.wait()
                except KeyboardInterrupt:
                    continue
        finally:
            signal.signal(signal.SIGTERM, before)

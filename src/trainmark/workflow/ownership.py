"""One invocation at a time runs a study, and a killed one leaves no lock in the way."""

import os
import socket
from pathlib import Path

from trainmark.machine.locks import try_lock
from trainmark.paths import StudyFolder
from trainmark.spec.errors import UserError

SNAKEMAKE_LOCKS = Path(".snakemake/locks")


def take_study(folder: StudyFolder, unlock_command: str) -> None:
    """Hold the study until this process ends."""
    folder.work.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder.work / "owner", os.O_RDWR | os.O_CREAT, 0o666)
    is_free = try_lock(descriptor)
    host, _, pid = os.read(descriptor, 512).decode(errors="replace").strip().partition(" ")
    if not is_free:
        os.close(descriptor)
        raise UserError(
            f"{folder.root} is being run by another invocation (process {pid} on {host}). "
            "Wait for it to end, or set another `results` folder."
        )
    for lock in _snakemake_locks(folder):
        if host != socket.gethostname():
            # A file lock need not reach across hosts, so that invocation may still be alive.
            os.close(descriptor)
            raise UserError(
                f"{folder.root} is locked by an invocation on {host or 'another host'}. "
                f"If that has ended, clear the lock with: {unlock_command}"
            )
        lock.with_name(lock.name.replace("output", "input")).unlink(missing_ok=True)
        lock.unlink(missing_ok=True)
    os.ftruncate(descriptor, 0)
    os.pwrite(descriptor, f"{socket.gethostname()} {os.getpid()}\n".encode(), 0)


def _snakemake_locks(folder: StudyFolder) -> list[Path]:
    return [
        lock
        for lock in SNAKEMAKE_LOCKS.glob("*.output.lock")
        if any(line.startswith(f"{folder.root}/") for line in lock.read_text().splitlines())
    ]

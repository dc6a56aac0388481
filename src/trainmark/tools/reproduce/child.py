"""Running the workflow as a child that ends with this process, however this one ends.

Snakemake alone would wait for its jobs. So the child leads a process group, and all of that group
gets what Ctrl-C would send: each run saves a checkpoint, and jobs on a cluster are cancelled.
"""

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainmark.launch.process import GRACE_S, TICK_S, stop_requests
from trainmark.machine.programs import signal_group

_GRACE_S = GRACE_S["signal"] + 10


@dataclass(frozen=True)
class Ended:
    exit_status: int
    stopped_by: int | None = None  # the signal that this process got


def run_child(command: Sequence[str], folder: Path) -> Ended:
    reading, writing = os.pipe()
    if (guard := os.fork()) == 0:
        _guard(reading)
    os.close(reading)

    def enlist() -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's `&` has it ignored
        os.write(writing, b"%d\n" % os.getpid())

    def pause(number: int, frame: object) -> None:
        signal_group(child.pid, signal.SIGTSTP)
        os.kill(os.getpid(), signal.SIGSTOP)
        signal_group(child.pid, signal.SIGCONT)

    with os.fdopen(writing, "wb") as leash, stop_requests() as requests:
        child = subprocess.Popen(
            command, cwd=folder, stdin=subprocess.DEVNULL, process_group=0, preexec_fn=enlist
        )
        before, passed_on = signal.signal(signal.SIGTSTP, pause), 1
        while child.poll() is None:
            time.sleep(TICK_S)
            if requests:
                leash.close()
            if requests.count(signal.SIGINT) > passed_on:  # a second Ctrl-C kills the run at once
                signal_group(child.pid, signal.SIGINT)
                passed_on += 1
        signal.signal(signal.SIGTSTP, before)
        os.kill(guard, signal.SIGKILL)
        os.waitpid(guard, 0)
    return Ended(child.returncode, requests[0] if requests else None)


def _guard(leash: int) -> None:
    """It stops the group once the parent lets go of the pipe, which SIGKILL cannot prevent."""
    with suppress(BaseException):  # such as the error for a group that has ended
        os.setsid()
        os.dup2(leash, 0)
        os.closerange(1, 4096)
        with os.fdopen(0, "rb", closefd=False) as pipe:
            group = int(pipe.read())
        os.killpg(group, signal.SIGINT)
        os.killpg(group, signal.SIGCONT)
        for _ in range(round(_GRACE_S / TICK_S)):
            time.sleep(TICK_S)
            os.killpg(group, 0)
        os.killpg(group, signal.SIGKILL)
    os._exit(0)

"""One start of a user's script: its ranks take orders, until it is killed or goes wrong."""

import json
import os
import re
import select
import signal
import socket
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainmark.job import Job
from trainmark.machine import family
from trainmark.machine.programs import signal_group
from trainmark.spec.errors import UserError
from trainmark.watcher.channel import LINE, NOTES, Report
from trainmark.worker.external.environment import Rendezvous, start_of
from trainmark.worker.outcomes import Stalled, tells_of_no_memory

_LOOK_EVERY_S = 1.0
_TIME_TO_EXIT_S = 10.0
# Less is what a launcher needs to poll its ranks.
_IDLE_CPU_SHARE, _IDLE_BYTES_A_SECOND = 0.05, 20_000
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_USE_TIMED = "If it trains in another way, wrap its loader: `for batch in timed(loader)`."


class Script:
    def __init__(self, job: Job, threads: int, place: Rendezvous, **settings: object) -> None:
        self._job, self._patience_s = job, job.patience_s or job.stall_s
        home = Path(os.environ.get(family.TASK, ""))  # which the launcher removes, come what may
        self._scratch = tempfile.TemporaryDirectory(
            prefix="", dir=home if home.name and home.is_dir() else None, ignore_cleanup_errors=True
        )
        self.folder = Path(self._scratch.name).resolve()
        self.notes: dict[str, list[str]] = defaultdict(list)
        self._notes, self._read_to = (self.folder / NOTES).open("a+"), 0
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self.folder / LINE))
        self._listener.listen()
        self._ranks: list[socket.socket] = []
        settings |= {"folder": str(self.folder), "patience_s": self._patience_s}
        self.start = start = start_of(job, threads, place, **settings)
        family.adopt_orphans()
        try:
            # In a session of its own, so that no signal that is meant for us makes it save.
            self._process = subprocess.Popen(
                start.arguments, env=start.environment, cwd=start.directory, start_new_session=True
            )
        except OSError as error:
            hint = " Is it `python3` here?" if start.arguments[0] == "python" else ""
            raise UserError(
                f"'{start.arguments[0]}' cannot be started: {error.strerror}.{hint}"
            ) from error

    def meet(self) -> list[Report]:
        """Wait until each rank of this node has taken its first step."""
        reports: list[Report] = []
        while not reports or len(reports) < reports[0].size // self._job.spec.shape.nodes:
            if not self._readable([self._listener]):
                raise self._failure() or UserError(self._why_no_step(reports))
            reports += self._accept()
        return reports

    def order(self, steps: int, trace: str | None = None) -> list[Report]:
        """Each rank writes its own trace, under the given name and its number."""
        while select.select([self._listener], [], [], 0)[0]:  # ranks that share no process group
            self._accept()
        for number, rank in enumerate(self._ranks):
            with suppress(OSError):  # its end shows below
                order = {"steps": steps, "trace": trace and f"{trace}{number}"}
                rank.sendall(f"{json.dumps(order)}\n".encode())
        reports: dict[socket.socket, Report] = {}
        while waiting := [rank for rank in self._ranks if rank not in reports]:
            for rank in self._readable(waiting) or waiting:
                reports[rank] = report = self._report_of(rank)
                if report.ended and (failure := self._failure(len(waiting) == 1)):
                    raise failure
        self.read_notes()
        return [reports[rank] for rank in self._ranks]

    def read_notes(self) -> None:
        if self._notes.closed:
            return
        self._notes.seek(self._read_to)
        text = self._notes.read().rpartition("\n")[0]
        self._read_to = self._read_to + len(text) + bool(text)
        for kind, said in map(json.loads, text.splitlines()):
            self.notes[kind].append(said)

    def stop(self) -> None:
        """Killed, since an exception or a signal would let it save over the user's checkpoints."""
        if self._notes.closed:
            return
        signal_group(self._process.pid, signal.SIGSTOP)
        family.kill(family.descendants)
        signal_group(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self.read_notes()
        for line in (*self._ranks, self._listener):
            line.close()
        self._notes.close()
        self._scratch.cleanup()

    def _accept(self) -> list[Report]:
        self._ranks.append(self._listener.accept()[0])
        self._readable(self._ranks[-1:])
        return [self._report_of(self._ranks[-1])]

    def _report_of(self, rank: socket.socket) -> Report:
        line = b""
        while not line.endswith(b"\n"):
            more = b""
            with suppress(OSError):
                more = rank.recv(1 << 20) if self._readable([rank]) else b""
            if not more:  # a forked process ends without a word
                return Report(ended=True)
            line += more
        return Report(**json.loads(line))

    def _readable(self, sources: list[Any]) -> list[Any]:
        """None once the script has ended. A loader's processes may keep a line open after that."""
        began = busy_at = time.monotonic()
        before: tuple[float, float] | None = None
        while not (ready := select.select(sources, [], [], _LOOK_EVERY_S)[0]):
            if self._process.poll() is not None:
                return select.select(sources, [], [], 0)[0]
            self._job.run.heartbeat.touch()
            self.read_notes()
            if passes := self.notes["no update"]:
                raise UserError(
                    f"The script never updates its weights: {passes[0]} batches went through its "
                    f"model, and no optimizer took a step. {_USE_TIMED}"
                )
            now, after = time.monotonic(), family.activity(everyone := family.descendants())
            if not (everyone and before and _is_idle(before, after, now - busy_at)):
                before, busy_at = after, now
            if now - busy_at > self._patience_s:
                raise Stalled(
                    f"The script hangs{self._place()}: it made no progress, and was idle, for "
                    f"{self._patience_s:g} s."
                )
            if now - began > self._job.stall_s:
                raise Stalled(
                    f"The script made no progress for {self._job.stall_s:g} s: it took no "
                    f"step{self._place()}."
                )
        return ready

    def _place(self) -> str:
        """The innermost line of the user's own, in the youngest process that has one."""
        family.send(family.descendants() or [self._process], signal.SIGURG)
        time.sleep(0.3)
        own = set(self.notes["read"])
        stacks = sorted(self.folder.glob("stack-*"), key=lambda path: path.stat().st_ino)
        places = [
            next(
                (
                    f"{Path(file).name}, line {line}"
                    for file, line, _ in frames
                    if str(self.start.directory / file) in own
                ),
                "",
            )
            for frames in (_FRAME.findall(path.read_text(errors="replace")) for path in stacks)
        ]
        found = list(dict.fromkeys(filter(None, places)))[:3]
        return f" at {' and at '.join(found)}" if found else ""

    def _failure(self, is_last: bool = True) -> Exception | None:
        """Once a rank has ended. One that failed leaves the others waiting for it."""
        self.read_notes()
        if is_last or self.notes["error"]:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_TIME_TO_EXIT_S)
            self.read_notes()
        status, errors = self._process.poll(), self.notes["error"]
        if not status and not (errors and (status is None or not self._ranks)):
            return None
        if tells_of_no_memory(" ".join(errors)):
            return RuntimeError(" ".join(errors))
        if not status:
            return UserError("One of the script's processes crashed.")
        if status < 0:
            return UserError(f"The script was killed by signal {-status}.")
        return UserError(f"The script exited with status {status}.")

    def _why_no_step(self, reports: list[Report]) -> str:
        if reports:
            return (
                f"The script ended, and only {len(reports)} of its {reports[0].size} ranks took a "
                "step."
            )
        if not self.notes["python"]:
            return (
                "The command ended, and started no Python that could be watched. That needs Python "
                "3.10 or later, without -I, -E or -S."
            )
        return f"The script ended and never updated its weights. {_USE_TIMED}"


def _is_idle(before: tuple[float, float], after: tuple[float, float], seconds: float) -> bool:
    cpu_s, moved = (late - early for early, late in zip(before, after, strict=True))
    return 0 <= cpu_s < _IDLE_CPU_SHARE * seconds and moved < _IDLE_BYTES_A_SECOND * seconds

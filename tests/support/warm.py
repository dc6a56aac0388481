"""Python processes that are forked from one which has already imported their framework.

Each is still a process of its own, and starts in milliseconds where a new one takes seconds.
"""

import atexit
import json
import os
import signal
import socket
import subprocess
import sys
import traceback
from contextlib import suppress
from functools import cache
from pathlib import Path


class Forked:
    """As much of Popen as the tests use."""

    def __init__(self, imports, settings, code, arguments, output=None, env=None):
        """`settings` are the variables that are read while the `imports` run."""
        self._line, theirs = socket.socketpair(socket.AF_UNIX)
        order = json.dumps(
            [code, list(map(str, arguments)), os.environ | (env or {}), str(Path.cwd())]
        )
        server = _server(imports, tuple(sorted(settings.items())))
        with theirs:
            socket.send_fds(server, [b"."], [theirs.fileno(), output.fileno() if output else 2])
        self._line.sendall(order.encode())
        self._line.shutdown(socket.SHUT_WR)
        self.pid, self.returncode = self._number(), None

    def _number(self):
        said = self._line.recv(8, socket.MSG_WAITALL)
        assert said, "the process that it is forked from has died"
        return int.from_bytes(said, "big", signed=True)

    def wait(self, timeout=None):
        if self.returncode is None:
            self._line.settimeout(timeout)
            self.returncode = self._number()
            self._line.close()
        return self.returncode

    def poll(self):
        with suppress(BlockingIOError):
            return self.wait(0)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@cache
def _server(imports, settings):
    ours, theirs = socket.socketpair(socket.AF_UNIX)
    with theirs:
        command = [sys.executable, "-P", __file__, imports]
        server = subprocess.Popen(command, stdin=theirs, env=os.environ | dict(settings))
    atexit.register(server.kill)
    return ours


def _serve(imports):
    exec(imports, {})
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    orders = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(orders, 1, 2)[1]:
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _watch(socket.socket(fileno=descriptors[0]), descriptors[1])
        for each in descriptors:
            os.close(each)


def _watch(line, output):
    code, arguments, environment, folder = json.load(line.makefile())
    if (pid := os.fork()) == 0:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.chdir(folder)
        os.environ.update(environment)
        sys.argv = ["-c", *arguments]
        try:
            exec(code, {})
        except BaseException:
            traceback.print_exc()
        os._exit(1)  # a worker leaves by itself
    line.sendall(pid.to_bytes(8, "big"))
    line.sendall(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]).to_bytes(8, "big", signed=True))
    os._exit(0)


if __name__ == "__main__":
    _serve(sys.argv[1])

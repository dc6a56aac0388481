"""The workflow that `reproduce` starts, and the jobs of that workflow, end with it."""

import signal
import subprocess
import sys

import pytest

from trainmark.tools.reproduce.child import Ended, run_child

JOB = """
import time
try:
    print("started", flush=True)
    for _ in range(1200):  # a signal that comes just before a sleep does not end it
        time.sleep(0.1)
except KeyboardInterrupt:
    print("saved")
"""
# Like Snakemake, it waits for its job whatever it is sent.
WORKFLOW = f"""
import signal, subprocess, sys
for number in signal.SIGINT, signal.SIGTERM:
    signal.signal(number, lambda *_: None)
subprocess.run([sys.executable, "-c", {JOB!r}])
"""
PARENT = f"""
import pathlib, signal, sys
from trainmark.tools.reproduce.child import run_child
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(128 + run_child([sys.executable, "-c", {WORKFLOW!r}], pathlib.Path()).stopped_by)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signal_to_the_parent_alone_stops_the_job(number):
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"started\n"
        parent.send_signal(number)
        assert parent.stdout.read() == b"saved\n"  # the pipe closes when all three have ended
    assert parent.returncode == (-number if number == signal.SIGKILL else 128 + number)


def test_the_childs_failure_is_told(tmp_path):
    assert run_child([sys.executable, "-c", "exit(7)"], tmp_path) == Ended(7)

"""A study folder in which the real Snakemake runs the real workflow."""

import csv
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil

from trainmark.paths import ASSETS, StudyFolder
from trainmark.records.read import read_records
from trainmark.records.record import Record

Value = TypeVar("Value")

_TESTS = Path(__file__).parents[1]
WITHOUT_A_FRAMEWORK = {"PYTHONPATH": f"{_TESTS / 'support/no_framework'}{os.pathsep}{_TESTS}"}

TINY = {
    "dataset": "fashion-mnist-sample",
    "grid": {"network": "mlp", "device": "cpu", "batch": 100},
    "epochs": 1,
    "repeats": 1,
}

# A network whose worker does what a file beside it says, so that its hash stays the same.
UNRELIABLE = """
import os, pathlib, time

def build(input_shape, classes, orders):
    order = pathlib.Path(orders).read_text
    if order() == "crash":
        os.abort()
    if order() == "hang":
        time.sleep(3600)
    import keras, numpy, tensorflow as tf
    from keras.layers import Dense, Dropout, Flatten

    def pause():
        time.sleep(0.1 if order() == "dawdle" else 0)
        return numpy.float32(0)

    class Pause(keras.layers.Layer):
        def call(self, x):
            return x + tf.reshape(tf.numpy_function(pause, [], tf.float32), [])

    layers = [Flatten(), Pause(), Dropout(0.2), Dense(classes)]
    return keras.Sequential([keras.Input(input_shape), *layers])
"""


@dataclass(frozen=True)
class Workdir:
    root: Path
    framework: bool = False  # or else its Keras networks train in NumPy, which starts at once

    @property
    def study(self) -> StudyFolder:
        return StudyFolder(self.root / "results" / "tiny")

    @property
    def environment(self) -> dict[str, str]:
        # A lock of its own, so that tests do not wait for one another.
        own = {"TRAINMARK_LOCK": str(self.root / "host.lock")}
        return os.environ | own | ({} if self.framework else WITHOUT_A_FRAMEWORK)

    def configure(self, study: dict[str, Any] | None = None, **keys: Any) -> "Workdir":
        devices = {"cpu": {"kind": "cpu"}, "gpu": {"kind": "gpu"}}
        config = {"run": "tiny", "runtime": "host", "devices": devices, **keys}
        config["studies"] = {"tiny": {**TINY, **(study or {})}}
        (self.root / "config").mkdir(parents=True, exist_ok=True)
        (self.root / "config/config.yaml").write_text(json.dumps(config))
        return self

    def unreliable_network(self, order: str) -> dict[str, Any]:
        """The `networks` of a config. It has one, which is called flaky."""
        self.root.mkdir(parents=True, exist_ok=True)
        (self.root / "flaky.py").write_text(UNRELIABLE)
        self.order(order)
        return {
            "flaky": {"source": "flaky.py:build", "args": {"orders": str(self.root / "orders")}}
        }

    def order(self, order: str) -> None:
        (self.root / "orders").write_text(order)

    def command(self, *arguments: str) -> list[str]:
        cores = [] if "--profile" in arguments else ["--cores", "all"]
        places = ["-s", str(ASSETS / "Snakefile"), "-d", str(self.root)]
        return [sys.executable, "-m", "snakemake", *cores, *places, *arguments]

    def start(self, *arguments: str, **variables: str) -> "Running":
        log = self.root / f"snakemake-{time.monotonic_ns()}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                self.command(*arguments),
                cwd=self.root,
                env=self.environment | variables,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                # A shell starts background jobs, perhaps these tests, with Ctrl-C ignored.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        return Running(process, log)

    def run(self, *arguments: str, status: int = 0, **variables: str) -> str:
        return self.start(*arguments, **variables).finish(status)

    def records(self) -> list[Record]:
        on_disk = read_records(self.study)
        assert on_disk.problems == []
        return [record for records in on_disk.records.values() for record in records]

    def summary(self) -> list[dict[str, str]]:
        with (self.study.tables / "summary.csv").open(newline="") as table:
            return list(csv.DictReader(table))

    def checkpoints(self) -> list[Path]:
        return sorted(self.study.work.glob("*/checkpoint-*.npz"))

    def processes(self, script: str = "") -> list[psutil.Process]:
        """Those that run `script` in this folder or on its files, apart from the test itself."""
        return [
            process
            for process in psutil.process_iter(["cmdline", "cwd"])
            if script in (line := " ".join(process.info["cmdline"] or []))
            and str(self.root) in f"{line} {process.info['cwd']}"
            and process.pid != os.getpid()
        ]


@dataclass(frozen=True)
class Running:
    process: "subprocess.Popen[bytes]"
    log: Path

    def finish(self, status: int = 0) -> str:
        try:
            self.process.wait(600)
        finally:
            if self.process.poll() is None:
                os.killpg(self.process.pid, signal.SIGKILL)
        output = self.log.read_text()
        assert self.process.returncode == status, output
        return output

    def until(self, condition: Callable[[], Value]) -> Value:
        def met() -> Value:
            value = condition()
            assert value or self.process.poll() is None, self.log.read_text()
            return value

        return eventually(met)


def eventually(condition: Callable[[], Value], patience_s: float = 300) -> Value:
    deadline = time.monotonic() + patience_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value

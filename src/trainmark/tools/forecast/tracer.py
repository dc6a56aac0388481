"""Processes that trace steps on fake tensors. Cells that differ only in their cards share one."""

import signal
import subprocess
import tempfile
import threading
from collections import defaultdict
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np

from trainmark.data import datasets
from trainmark.job import Job
from trainmark.launch.images.build import build_image
from trainmark.launch.images.plan import image_for
from trainmark.launch.runtimes.host import Host
from trainmark.launch.runtimes.task import Task, inherited
from trainmark.machine.programs import die_with_parent
from trainmark.machine.software import python_problem
from trainmark.sections import Dataset, Synthetic
from trainmark.spec.errors import UserError
from trainmark.spec.run import RunSpec, Shape, Training
from trainmark.spec.secrets import aliases_in, known_secrets
from trainmark.spec.step_trace import Kernels, StepTrace
from trainmark.study.config import Config, Device
from trainmark.study.study import Study

_ROWS = 4  # of made-up data, which a batch repeats
_PATIENCE_S = 300


class NoForecast(Exception):
    """The message says what stands in the way."""


@dataclass(frozen=True)
class _Answer:
    trace: StepTrace | None = None
    reason: str = ""


@dataclass(frozen=True)
class _Process:
    popen: subprocess.Popen[bytes]
    log: IO[bytes]


def micro_batch(spec: RunSpec) -> int:
    return spec.cell.batch // ((spec.shape.total_replicas or 1) * spec.cell.accumulate)


def gathers_bfloat16(spec: RunSpec) -> bool:
    return (spec.cell.strategy, spec.cell.precision) == ("fsdp", "mixed_bfloat16")


class Tracer(ExitStack):
    """Several threads may ask at once, and each then gets a process."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config, self._has_ended = config, False
        self._answers: dict[object, _Answer] = {}
        self._locks: defaultdict[object, threading.Lock] = defaultdict(threading.Lock)
        self._idle: defaultdict[object, list[_Process]] = defaultdict(list)
        self._tasks: dict[str | None, Task] = {}
        self._data: dict[str, str] = {}

    def __exit__(self, *raised: Any) -> bool | None:
        """After Ctrl-C, threads that are still asking start no new process."""
        with self._locks[None]:
            self._has_ended = True
        return super().__exit__(*raised)

    def prepare(self, study: Study, spec: RunSpec) -> None:
        """What may fetch or write, before any thread starts."""
        python = study.devices[spec.cell.device].python
        if python not in self._tasks:
            own = self._python_for(python, spec)
            self._tasks[python] = Task("trainmark.worker.forecast", python=own)
        if spec.data.digest not in self._data:
            self._data[spec.data.digest] = str(self._some_data(study, spec).absolute())

    def _python_for(self, python: str | None, spec: RunSpec) -> str | None:
        if python:
            if problem := python_problem(path := str(Path(python).expanduser().absolute())):
                raise UserError(problem)
            return path
        if not (plan := image_for("host", spec, Device(kind="cpu"), self._config)):
            return None
        return f"{build_image(plan, plan.folder / f'{plan.name}.log').reference}/bin/python"

    def _some_data(self, study: Study, spec: RunSpec) -> Path:
        """Nothing is downloaded or generated whole. A user's files have been read already."""
        data, entry = spec.data, study.datasets[spec.data.name]
        cache = Path(self._config.cache).expanduser()
        if entry is None or entry.synthetic:
            like = Synthetic(shape=list(data.input_shape), dtype="uint8", classes=data.classes)
            like = entry.synthetic if entry and entry.synthetic else like
            few = like.model_copy(update={"train_samples": _ROWS, "test_samples": 0})
            entry = Dataset(synthetic=few)
            cache = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="trainmark-")))
        folder = datasets.prepare(data.name, entry, cache)
        if entry.synthetic and entry.synthetic.dtype == "int32":
            # A user's model is told of as many kinds of token as the data has.
            np.load(folder / "x_train.npy", mmap_mode="r+").flat[-1] = like.vocabulary - 1
        return folder

    def trace(self, study: Study, spec: RunSpec, kernels: Kernels) -> StepTrace:
        name, python = spec.cell.network, study.devices[spec.cell.device].python
        source = study.sources.get(name)
        cell = replace(spec.cell, device="", batch=micro_batch(spec), strategy="auto", accumulate=1)
        cell = replace(cell, dotted=tuple(x for x in cell.dotted if x[0].startswith("env.")))
        cell = replace(cell, precision="float32") if cell.precision == "tf32" else cell
        data = spec.data
        alone = RunSpec(cell, Shape("cpu"), data, Training(spec.training.optimizer), spec.network)
        job = Job(
            alone,
            self._data[data.digest],
            "",
            str(source.absolute()) if source else None,
            files=[str(file) for file in study.files.get(name, [])],
            workdir=str(Path.cwd()),
        )
        request = {"kernels": kernels, "gathers_bfloat16": gathers_bfloat16(spec)}
        key = python, alone.key, *request.values()
        with self._locks[key]:
            if key not in self._answers:
                line = msgspec.json.encode(request | {"job": job.to_dict()})
                self._answers[key] = self._ask(python, spec, line)
        if (answer := self._answers[key]).trace is None:
            raise NoForecast(known_secrets().filtered(answer.reason))
        return answer.trace

    def _ask(self, python: str | None, spec: RunSpec, line: bytes) -> _Answer:
        variables = inherited(aliases_in((spec.cell, spec.network)))
        idle = self._idle[python, str(variables), str(spec.cell.environment)]
        with self._locks[None]:
            if self._has_ended:
                raise CancelledError
            process = idle.pop() if idle else self._start(self._tasks[python], variables)
        popen = process.popen
        assert popen.stdin
        assert popen.stdout
        (alarm := threading.Timer(_PATIENCE_S, popen.kill)).start()
        try:
            with suppress(BrokenPipeError):
                popen.stdin.write(line + b"\n")
                popen.stdin.flush()
            said, is_late = popen.stdout.readline(), alarm.finished.is_set()
        finally:
            alarm.cancel()
        if said:
            idle.append(process)
            return msgspec.json.decode(said, type=_Answer)
        if is_late or popen.wait() == -signal.SIGKILL:
            return _Answer(reason=f"It was stopped, as a step may take {_PATIENCE_S} s to trace.")
        process.log.seek(0)
        last = process.log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return _Answer(reason=f"Its process ended with status {popen.returncode}. {last[:300]}")

    def _start(self, task: Task, variables: dict[str, str]) -> _Process:
        task = Task(task.program, python=task.python, environment=variables)
        command = Host().command(task, None)
        self.callback(Host().clean_up, task)
        log = self.enter_context((task.scratch / "log").open("w+b"))
        popen = subprocess.Popen(
            command.argv,
            env=command.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            preexec_fn=partial(die_with_parent, signal.SIGKILL),
        )
        self.enter_context(popen)
        self.callback(popen.kill)
        return _Process(popen, log)

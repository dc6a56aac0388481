"""Starting workers for gpu_check.py, alone or in turns, with none of the launcher's packages."""

import json
import os
import re
import select
import subprocess
import sys
import tarfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.gpu_check_paths import SOURCES, Record, Trial
from benchmarks.gpu_check_tuning import add_chat_arrays, saved_model
from trainmark.job import Job
from trainmark.launch.runtimes.host import empty_caches
from trainmark.paths import RunFolder, StudyFolder
from trainmark.spec.files import write_atomically
from trainmark.spec.run import DataSpec, RunSpec

_LOOK_EVERY_S = 0.5


@dataclass
class Worker:
    process: subprocess.Popen[bytes]
    run: RunFolder
    hosts: set[str] = field(default_factory=set)  # that it listened on, but for loopback


@dataclass
class Bench:
    scratch: Path
    environment: dict[str, str]  # of a worker
    deadline: float = 0.0  # of the path that is being tried
    _finished: dict[tuple[str, int], Record] = field(default_factory=dict)

    @property
    def study(self) -> StudyFolder:
        return StudyFolder(self.scratch / "gpu-check")

    def train(self, trial: Trial, spec: RunSpec) -> Record:
        """A run that several paths need is made once."""
        if (spec.key, spec.repeat) not in self._finished:
            with ExitStack() as stack:
                worker = self._start(stack, trial, spec, takes_turns=False)
                while self._goes_on(worker):
                    with suppress(subprocess.TimeoutExpired):
                        worker.process.wait(_LOOK_EVERY_S)
                    if trial.several:
                        worker.hosts |= listening_hosts(worker.process.pid)
                self._finished[spec.key, spec.repeat] = self._record(worker, spec)
        return self._finished[spec.key, spec.repeat]

    def train_in_turns(self, trial: Trial, specs: list[RunSpec]) -> list[Record]:
        """They load one after the other, and then whoever has waited longest goes on."""
        with ExitStack() as stack:
            workers = [self._start(stack, trial, spec, takes_turns=True) for spec in specs]
            pipes = [
                [stack.enter_context(pipe.open("r+b", buffering=0)) for pipe in _pipes(each.run)]
                for each in workers
            ]

            def asks(number: int) -> bool:
                while self._goes_on(workers[number]):
                    if select.select(pipes[number][:1], [], [], _LOOK_EVERY_S)[0]:
                        return bool(pipes[number][0].read(256))
                return False

            waiting = [number for number in range(len(workers)) if asks(number)]
            while waiting:
                pipes[number := waiting.pop(0)][1].write(b".")
                waiting += [number] if asks(number) else []
            return list(map(self._record, workers, specs))

    def _goes_on(self, worker: Worker) -> bool:
        return worker.process.poll() is None and time.monotonic() < self.deadline

    def _start(self, stack: ExitStack, trial: Trial, spec: RunSpec, takes_turns: bool) -> Worker:
        name, source = f"{spec.key}-{spec.repeat}", self.scratch / "network.py"
        source.write_text(SOURCES.get(trial.network, ""))
        source = saved_model(self.scratch, spec) if spec.network.library else source
        run = RunFolder(self.scratch / name)
        job = Job(
            spec,
            str(self.random_data(spec.data, trial.inputs)),
            str(run.root),
            str(source),
            measure_ceiling=True,
            interleaved=takes_turns,
            takes_turns=takes_turns,
            checkpoint_s=0.2 if spec.cell.strategy == "fsdp" else Job.checkpoint_s,
        )
        write_atomically(run.root / "job.json", job.to_json())
        caches = stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))
        environment = {k: v for k, v in self.environment.items() if not k.endswith("_CACHE_DIR")}
        environment |= empty_caches(Path(caches))
        if takes_turns:
            environment["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
            environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
            for pipe in _pipes(run):
                os.mkfifo(pipe)
        self.study.logs.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-P", "-m", "trainmark.worker", str(run.root / "job.json")]
        with (self.study.logs / f"{name}.log").open("w") as log:
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        stack.enter_context(process)
        stack.callback(process.kill)
        return Worker(process, run)

    def _record(self, worker: Worker, spec: RunSpec) -> Record:
        if worker.process.poll() is None:
            return {"status": "timeout", "reason": "It was stopped, as its time was up."}
        if not worker.run.draft.exists():
            return {"status": "failed", "reason": "The worker left no record."}
        record: Record = json.loads(text := worker.run.draft.read_text())
        write_atomically(self.study.runs / spec.key / f"{spec.repeat}-{record['id']}.json", text)
        return record | {"open_to_the_network": sorted(worker.hosts)}

    def random_data(self, data: DataSpec, dtype: str) -> Path:
        import numpy as np  # which may only now be installed

        folder, random = self.scratch / data.digest, np.random.RandomState(0)
        if not folder.exists():
            folder.mkdir()
            for split, count in (("train", data.train_samples), ("test", data.test_samples)):
                x = random.randint(256, size=(count, *data.input_shape))
                y = random.randint(data.classes, size=count, dtype=np.int32)
                np.save(
                    folder / f"x_{split}.npy", (x / 255 if "float" in dtype else x).astype(dtype)
                )
                np.save(folder / f"y_{split}.npy", y)
                if data.layout:
                    add_chat_arrays(folder, split)
        return folder

    def publish(self, results: dict[str, str], out: Path) -> None:
        """The archive is whole at every moment, so that a kill loses only the run in progress."""
        write_atomically(self.study.root / "paths.json", json.dumps(results, indent=2) + "\n")
        partial = out.with_name(f".{out.name}.partial")
        with tarfile.open(partial, "w:gz") as archive:
            archive.add(self.study.root, self.study.root.name)
        partial.replace(out)


def _pipes(run: RunFolder) -> tuple[Path, Path]:
    return run.turn_wanted, run.turn_granted


def listening_hosts(pid: int) -> set[str]:
    """The addresses but loopback on which a process or its ranks listen, from Linux's /proc."""
    hosts = set()
    with suppress(OSError):
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            hosts |= listening_hosts(int(child))
    with suppress(OSError):
        files = {os.path.realpath(file) for file in Path(f"/proc/{pid}/fd").iterdir()}
        own = set(re.findall(r"socket:\[(\d+)", " ".join(files)))
        tables = (table.read_text() for table in Path(f"/proc/{pid}/net").glob("tcp*"))
        for row in (line.split() for table in tables for line in table.splitlines()[1:]):
            if row[3] == "0A" and row[9] in own:
                words = re.findall(r".{8}", row[1].partition(":")[0])
                host = ip_address(b"".join(int(w, 16).to_bytes(4, sys.byteorder) for w in words))
                hosts |= set() if host.is_loopback else {str(host)}
    return hosts

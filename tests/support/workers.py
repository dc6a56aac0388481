"""Running the real worker process on a small spec."""

import csv
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass, fields, replace
from pathlib import Path

from support.warm import Forked

from trainmark.analysis.audit import audit_cells
from trainmark.analysis.load import load_results
from trainmark.data import datasets
from trainmark.job import Job
from trainmark.paths import RunFolder, StudyFolder
from trainmark.records.read import read_record
from trainmark.records.write import store
from trainmark.report.outputs import write_tables
from trainmark.sections import Dataset, Synthetic
from trainmark.spec.cell import AXES, Cell
from trainmark.spec.run import NetworkSpec, Optimizer, RunSpec, Shape, Training
from trainmark.spec.world import World
from trainmark.worker import process
from trainmark.worker.local_ranks import free_address

SGD = Optimizer("sgd", 0.05, 0.9)
IN_ONE_PROCESS = """
import pathlib, sys
from trainmark.job import Job
from trainmark.spec.world import World
from trainmark.worker import main, process
from trainmark.records.write import write_draft
jobs = [Job.read(pathlib.Path(folder, "job.json")) for folder in sys.argv[2:]]
process.start_framework(jobs[0].spec.cell, jobs[0].spec.shape, process.thread_count(None))
process.start_framework = lambda *_: None
exec(sys.argv[1], {})
for job in jobs:
    write_draft(job.run, World(), main.run(job))
process.leave(0)
"""
# As one of several ranks, whose group then serves all the jobs.
NATIVELY = """
import pathlib, sys
from trainmark.job import Job
from trainmark.spec.world import World
from trainmark.worker import main, process
from trainmark.records.write import write_draft
jobs = [Job.read(pathlib.Path(folder, "job.json")) for folder in sys.argv[2:]]
process.start_pytorch(jobs[0].spec.cell, jobs[0].spec.shape, 1)
process.start_pytorch = lambda *_: None
exec(sys.argv[1], {})
for job in jobs:
    write_draft(job.run, World.here(), main.run(job))
assert "keras" not in sys.modules
process.leave(0)
"""


# As the worker imports its framework, but with none of the settings that depend on the job.
IMPORTS = """
import gc, importlib, sys
from trainmark.worker import main, process
finders = list(sys.meta_path)
process._hide(set({hidden!r}) | set(process._OPTIONAL_FOR_KERAS))
gc.disable()
for name in {modules!r}:
    importlib.import_module(name)
gc.freeze()
gc.enable()
sys.meta_path[:] = finders
"""


def python_for(spec, code, arguments, output=None, env=None, *, is_rank=False):
    """A process for this spec's worker. It is forked unless its imports depend on the spec."""
    framework, shape = spec.cell.framework, spec.shape
    is_plain = (
        shape.kind == "cpu"
        and shape.onednn is None
        and not (shape.memory_mb or spec.cell.environment)
    )
    is_plain &= spec.workload != "external" and (framework != "jax" or shape.replicas == 1)
    if not is_plain or (env and not is_rank):
        command = [sys.executable, "-c", code, *arguments]
        return subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | (env or {}))
    hidden = set(process.FRAMEWORKS) - {framework}
    modules = ["trainmark.worker.loop", *["torch._dynamo"] * (framework == "torch")]
    if spec.workload == "keras":
        modules.append("trainmark.worker.keras.workload")
        hidden |= set() if framework == "jax" else {"scipy"}
    settings = {
        "KERAS_BACKEND": framework,
        "KERAS_TORCH_DEVICE": "cpu",
        "JAX_PLATFORMS": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
        "TF_CPP_MIN_LOG_LEVEL": "2",
        "OMP_NUM_THREADS": str(process.thread_count(shape.threads)),
    }
    imports = IMPORTS.format(hidden=sorted(hidden), modules=modules)
    return Forked(imports, settings, code, arguments, output, env)


def synthetic(shape, **settings):
    return Dataset(synthetic=Synthetic(shape=shape, **settings))


@dataclass
class Workers:
    root: Path
    started: int = 0

    def job(self, network="mlp", dataset=None, samples=(256, 100), **settings):
        """Settings are any fields of the cell, shape, training, job or spec."""

        def taken(names):
            return {name: settings.pop(name) for name in list(settings) if name in names}

        def fields_of(kind):
            return taken({field.name for field in fields(kind)})

        name = "made-up" if dataset else "fashion-mnist-sample"
        data = datasets.describe(name, dataset, self.root / "cache")
        data = replace(
            data,
            train_samples=min(samples[0], data.train_samples),
            test_samples=min(samples[1], data.test_samples),
        )
        cell = Cell(network, **{"device": "cpu", "batch": 32} | taken(AXES))
        shape = Shape(**{"kind": "cpu"} | fields_of(Shape))
        training = {"optimizer": SGD} | fields_of(Training)
        if not training.keys() & {"epochs", "steps", "seconds"}:
            training["steps"] = 4
        definition = settings.pop("definition", NetworkSpec())
        spec = RunSpec(cell, shape, data, Training(**training), definition, **taken({"repeat"}))
        self.started += 1
        data_dir = datasets.prepare(name, dataset, self.root / "cache")
        return Job(spec, str(data_dir), str(self.root / f"run-{self.started}"), **settings)

    def start(self, job, plant="", env=None):
        """`plant` is Python that runs once the framework is imported, to plant a fault."""
        folder = Path(job.run_dir)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "job.json").write_text(job.to_json())
        program = (
            "from trainmark.worker import main, process\n"
            "start = process.start_framework\n"
            f"process.start_framework = lambda *a: (start(*a), exec({plant!r}, {{}}))\n"
            "main.main()"
        )
        with (folder / "log").open("a") as log:
            return python_for(job.spec, program, [folder / "job.json"], log, env)

    def finish(self, job, plant="", env=None):
        assert self.start(job, plant, env).wait(900) == 0, self.log(job)
        return read_record(RunFolder(Path(job.run_dir)).draft)

    def finish_all(self, jobs, plant=""):
        """One after the other in one process, which spares each the import of its framework."""
        for job in jobs.values():
            Path(job.run_dir).mkdir(parents=True, exist_ok=True)
            Path(job.run_dir, "job.json").write_text(job.to_json())
        spec = next(iter(jobs.values())).spec
        program = IN_ONE_PROCESS if spec.workload == "keras" else NATIVELY
        arguments = [plant, *(job.run_dir for job in jobs.values())]
        peers = [free_address()] * spec.processes_a_node
        worlds = [World(rank, rank, peers).environment for rank in range(len(peers))]
        ranks = [
            python_for(spec, program, arguments, env=world, is_rank=True)
            for world in (worlds[1:] and worlds) or [{}]
        ]
        try:
            assert [rank.wait(900) for rank in ranks] == [0] * len(ranks)
        finally:
            for rank in ranks:
                rank.kill()
        return {name: read_record(RunFolder(Path(jobs[name].run_dir)).draft) for name in jobs}

    def run(self, network="mlp", plant="", **settings):
        return self.finish(self.job(network, **settings), plant)

    def own(self, code, function="build", **definition):
        """The settings that train a user's network, from a file that holds `code`."""
        source = self.root / f"model{self.started}.py"
        source.write_text(textwrap.dedent(code))
        return {"source": str(source), "definition": NetworkSpec(function=function, **definition)}

    def native(self, network="own", code=None, definition=None, **settings):
        """The job of a PyTorch module: from `code`, from a definition, or a built-in's twin."""
        own = self.own(code, **(definition or {})) if code else {}
        spec = replace(own.pop("definition", NetworkSpec(**definition or {})), native=True)
        return self.job(network, framework="torch", threads=1, definition=spec, **own | settings)

    def log(self, job):
        return (Path(job.run_dir) / "log").read_text()

    def audit(self, record, reference):
        """The verdict of the equivalence audit on `record`, as the tables would give it."""
        folder = StudyFolder(self.root / f"audit-{record.id}-{reference.id}")
        renamed = replace(record.spec, cell=replace(record.spec.cell, device="other"))
        store(folder, reference)
        store(folder, replace(record, spec=renamed))
        rows = sorted(load_results(folder).cells, key=lambda row: row.cell.device)
        return audit_cells(rows)[rows[1]]

    def summary(self, record):
        """The record's row of summary.csv."""
        folder = StudyFolder(self.root / f"summary-{record.id}")
        store(folder, record)
        write_tables(folder)
        with (folder.tables / "summary.csv").open() as table:
            return next(csv.DictReader(table))

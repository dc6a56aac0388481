"""Try every path of the worker on a GPU machine that has only PyTorch, JAX or TensorFlow.

    python benchmarks/gpu_check.py
    tar xf gpu-check.tar.gz && trainmark report gpu-check    # on any machine

With --native it tries only the paths of PyTorch modules and scripts, which need no other package
than PyTorch and NumPy. Otherwise Keras and the worker's other needs go into a scratch folder.
For a machine that is offline:

    python benchmarks/gpu_check.py --save-wheels wheels --python-version 3.12    # elsewhere
    python benchmarks/gpu_check.py --wheels wheels

It exits with 1 if a path failed or was not reached. The data is random, so the records say how
fast a network trains, not how well.
"""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "src"), str(ROOT)]

from benchmarks import gpu_check_packages as packages  # noqa: E402
from benchmarks.gpu_check_paths import (  # noqa: E402
    PATHS,
    SOURCES,
    Record,
    Trial,
    problems,
    spec_of,
    why_not,
)
from trainmark.machine.gpus import find_gpus, idlest, too_old  # noqa: E402
from trainmark.machine.software import host_build  # noqa: E402
from trainmark.spec.cell import Framework  # noqa: E402
from trainmark.spec.files import write_atomically  # noqa: E402
from trainmark.spec.job import Job  # noqa: E402
from trainmark.spec.paths import RunFolder, StudyFolder  # noqa: E402
from trainmark.spec.run import DataSpec, RunSpec  # noqa: E402

BUDGET_S = 525
NATIVE = [name for name, trial in PATHS.items() if trial.native]
LONGEST_RUN = 0.3  # of all the time, so that a run that hangs leaves some for the others


@dataclass(frozen=True)
class Bench:
    scratch: Path
    environment: dict[str, str]  # of a worker

    @property
    def study(self) -> StudyFolder:
        return StudyFolder(self.scratch / "gpu-check")

    def train(self, trial: Trial, spec: RunSpec, seconds: float) -> Record:
        run, source = RunFolder(self.scratch / spec.key), self.scratch / "network.py"
        source.write_text(SOURCES.get(trial.network, ""))
        job = Job(
            spec,
            str(self.random_data(spec.data, trial.inputs)),
            str(run.root),
            str(source),
            measure_ceiling=True,
            device_data_mb=0 if trial.streamed else None,
        )
        write_atomically(run.root / "job.json", job.to_json())
        self.study.logs.mkdir(parents=True, exist_ok=True)
        worker = [sys.executable, "-P", "-m", "trainmark.worker", run.root / "job.json"]
        with (self.study.logs / f"{spec.key}-0.log").open("w") as log:
            try:
                subprocess.run(
                    worker, env=self.environment, stdout=log, stderr=log, timeout=seconds
                )
            except subprocess.TimeoutExpired:
                return {"status": "timeout", "reason": f"It was stopped after {seconds:.0f} s."}
        if not run.draft.exists():
            return {"status": "failed", "reason": "The worker left no record."}
        record: Record = json.loads(text := run.draft.read_text())
        write_atomically(self.study.runs / spec.key / f"0-{record['id']}.json", text)
        return record

    def random_data(self, data: DataSpec, dtype: str) -> Path:
        import numpy as np  # which may only now be installed

        folder, random = self.scratch / data.digest, np.random.RandomState(0)
        if not folder.exists():
            folder.mkdir()
            for split, count in (("train", data.train_samples), ("test", data.test_samples)):
                x = random.randint(256, size=(count, *data.input_shape))
                np.save(
                    folder / f"x_{split}.npy", (x / 255 if "float" in dtype else x).astype(dtype)
                )
                np.save(folder / f"y_{split}.npy", random.randint(10, size=count, dtype=np.int32))
        return folder

    def publish(self, results: dict[str, str], out: Path) -> None:
        """The archive is whole at every moment, so that a kill loses only the run in progress."""
        write_atomically(self.study.root / "paths.json", json.dumps(results, indent=2) + "\n")
        partial = out.with_name(f".{out.name}.partial")
        with tarfile.open(partial, "w:gz") as archive:
            archive.add(self.study.root, self.study.root.name)
        partial.replace(out)


def claim_gpus(frameworks: list[Framework]) -> list[str]:
    """Every granted card of the commonest model."""
    driver = find_gpus()
    if not (gpus := idlest(driver.gpus, len(driver.gpus), None)):
        sys.exit(f"Found no GPU ({driver.problem or 'none is visible'}). --cpu rehearses.")
    print(f"{len(gpus)} x {gpus[0].name}, driver {driver.version}", flush=True)
    for framework in frameworks:
        if (build := host_build(framework)) and (why := too_old(None, gpus, framework, build)):
            sys.exit(f"{why} Or leave {framework} out with --framework.")
    return [gpu.uuid for gpu in gpus]


def chosen_runs(options: argparse.Namespace, devices: int) -> dict[str, tuple[Trial, RunSpec]]:
    """Each path under every framework before the next path."""
    runs: dict[str, tuple[Trial, RunSpec]] = {}
    for name in dict.fromkeys(options.paths):
        for framework in dict.fromkeys(options.framework):
            trial = PATHS[name]
            spec = spec_of(trial, framework, "cpu" if options.cpu else "gpu", devices)
            if reason := why_not(trial, spec):
                if framework == "torch" or not trial.native:
                    print(f"{name}, {framework}: does not apply. {reason}", flush=True)
            elif (trial.streamed, spec) not in ((t.streamed, s) for t, s in runs.values()):
                runs[f"{name}, {framework}"] = (trial, spec)
    return runs


def check(options: argparse.Namespace, scratch: Path) -> int:
    deadline = time.monotonic() + options.seconds
    site = ""
    if not all(PATHS[name].native for name in options.paths):
        sys.path.insert(0, site := str(packages.install_missing(scratch, options.wheels)))
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), site, os.environ.get("PYTHONPATH")]))
    gpus = [] if options.cpu else claim_gpus(options.framework)
    own = {"PYTHONPATH": path, "KERAS_HOME": str(scratch), "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    bench, runs = Bench(scratch, os.environ | own), chosen_runs(options, len(gpus) or 2)
    results, passed = dict.fromkeys(runs, "not reached"), 0
    bench.publish(results, options.out)
    for name, (trial, spec) in runs.items():
        if (left_s := deadline - (started := time.monotonic())) > 0:
            record = bench.train(trial, spec, min(left_s, LONGEST_RUN * options.seconds))
            found = [f"PROBLEM {problem}" for problem in problems(trial, spec, record)]
            outcome = (
                f"{record['status']} in {time.monotonic() - started:.0f} s. {record['reason']}"
            )
            results[name], passed = "\n  ".join([outcome.strip(), *found]), passed + (not found)
            bench.publish(results, options.out)
        print(f"{name}: {results[name]}", flush=True)
    print(f"{passed} of {len(runs)} paths passed. Records and logs: {options.out}")
    return int(not runs or passed < len(runs))


def parse_options() -> argparse.Namespace:
    installed = [name for name in get_args(Framework) if find_spec(name)]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--framework", nargs="+", choices=installed, default=installed, help="default: all")
    add("--paths", nargs="+", choices=PATHS, default=PATHS, metavar="NAME", help=", ".join(PATHS))
    add("--native", action="store_const", const=NATIVE, dest="paths", help="install nothing")
    add("--cpu", action="store_true", help="rehearse small runs on the CPU")
    add("--out", type=Path, default=Path("gpu-check.tar.gz"), help="rewritten after each run")
    add("--seconds", type=float, default=BUDGET_S, help="for all of it; default: %(default)s")
    add("--wheels", type=Path, metavar="FOLDER", help="install from here, with no index")
    add("--save-wheels", type=Path, metavar="FOLDER", help="only fill a folder for --wheels")
    add("--python-version", default=platform.python_version(), help="for --save-wheels")
    add("--machine", default="x86_64", help="for --save-wheels; default: %(default)s")
    options = parser.parse_args()
    if not installed and not options.save_wheels:
        parser.error("none of TensorFlow, JAX and PyTorch is installed")
    if not options.out.parent.is_dir():
        parser.error(f"--out: there is no folder {options.out.parent}")
    return options


def main() -> int:
    options = parse_options()
    # Unwinding ends the worker too, which would otherwise keep the GPU.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as name:
        try:
            if not (folder := options.save_wheels):
                return check(options, Path(name))
            packages.save_wheels(Path(name), folder, options.python_version, options.machine)
        except subprocess.CalledProcessError:
            sys.exit("pip could not get Keras's packages. Offline, see --wheels and --save-wheels.")
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""Try every path of the worker on a GPU machine that has only PyTorch, JAX or TensorFlow.

    python benchmarks/gpu_check.py
    tar xf gpu-check.tar.gz && trainmark report gpu-check    # on any machine

With --native it tries only the paths of PyTorch modules and scripts, which need no other package
than PyTorch and NumPy, and those of fine-tuning if peft is installed. Otherwise Keras and the
worker's other needs go into a scratch folder.
For a machine that is offline:

    python benchmarks/gpu_check.py --save-wheels wheels --python-version 3.12    # elsewhere
    python benchmarks/gpu_check.py --wheels wheels

It exits with 1 if a path failed or was not reached. The data is random, so the records say how
fast a network trains, not how well.
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "src"), str(ROOT)]

from benchmarks import gpu_check_packages as packages  # noqa: E402
from benchmarks.gpu_check_paths import PATHS, Trial, spec_of, why_not  # noqa: E402
from benchmarks.gpu_check_series import try_path  # noqa: E402
from benchmarks.gpu_check_workers import Bench  # noqa: E402
from trainmark.machine.gpus import find_gpus, idlest, too_old  # noqa: E402
from trainmark.machine.software import host_build  # noqa: E402
from trainmark.spec.cell import Framework  # noqa: E402
from trainmark.spec.run import RunSpec  # noqa: E402

BUDGET_S = 1800
NATIVE = [name for name, trial in PATHS.items() if trial.native]
LONGEST_PATH = 0.3  # of all the time, so that one that hangs leaves some for the others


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
            elif (trial.streamed, trial.series, spec) not in (
                (t.streamed, t.series, s) for t, s in runs.values()
            ):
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
        if (started := time.monotonic()) < deadline:
            bench.deadline = min(deadline, started + LONGEST_PATH * options.seconds)
            status, remark, found = try_path(bench, trial, spec)
            outcome = f"{status} in {time.monotonic() - started:.0f} s. {remark}".strip()
            results[name] = "\n  ".join([outcome, *(f"PROBLEM {problem}" for problem in found)])
            passed += not found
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

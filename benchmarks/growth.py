"""How `import` and `compare` grow with their input: a usual size, and ten times that.

They run in this process, as the start of Python would hide how the work itself grows.
"""

import io
import json
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.harness import Bench, ratio, show
from trainmark.analysis.load import load_results
from trainmark.paths import StudyFolder
from trainmark.records.record import Machine, Record, Timing, new_id
from trainmark.records.write import store
from trainmark.spec.cell import Cell
from trainmark.spec.run import DataSpec, RunSpec, Shape, Training
from trainmark.tools.compare.comparison import compare
from trainmark.tools.compare.view import print_text
from trainmark.tools.imports.store import import_files

AXES = ["network=mlp", "device=gpu", "batch=32"]
Work = Callable[[], object]


def run(bench: Bench) -> None:
    inputs: dict[str, tuple[int, Callable[[Path, int], Work]]] = {
        "import, repeats": (100, partial(_import, _repeats)),
        "import, cells": (100, partial(_import, _cells)),
        "import, epochs": (1000, partial(_import, _epochs)),
        "import, step rows": (5000, partial(_import, _step_rows)),
        "import, columns": (500, partial(_import, _columns)),
        "import, Trainer entries": (2000, partial(_import, _trainer)),
        "compare, repeats": (100, partial(_compare, lambda n: (32, "gpu", n))),
        "compare, cells": (100, partial(_compare, lambda n: (n // 2 + 1, "gpu", n % 2))),
        "compare, hardware models": (
            100,
            partial(_compare, lambda n: (32, f"gpu {n // 2}", n % 2)),
        ),
    }
    for what, (usual, prepare) in inputs.items():
        works = {str(n): prepare(bench.folder / new_id(), n) for n in (usual, usual * 10)}
        _seconds(works[str(usual)])  # imports and caches
        timings = {name: partial(_seconds, work) for name, work in works.items()}
        few, many = bench.interleaved(timings).values()
        show(f"{what}: {usual * 10:,}, s", many)
        show(f"{what}: {usual * 10:,} / {usual:,}", ratio(many, few), at_most=12)


def _seconds(work: Work) -> float:
    """Of the CPU, as waiting for the disk varies more than the work does."""
    started = time.process_time()
    with redirect_stdout(io.StringIO()):
        work()
    return time.process_time() - started


def _import(logs: Callable[[int], dict[str, str]], root: Path, size: int) -> Work:
    root.mkdir()
    files = {root / name: text for name, text in logs(size).items()}
    for path, text in files.items():
        path.write_text(text)
    return lambda: import_files(list(files), StudyFolder(root / new_id()), AXES, None)


def _history(epochs: int, seed: int = 0) -> str:
    rows = (f"{n},{seed + 1 / (n + 1)},0.5,{20 + n % 2}\n" for n in range(epochs))
    return "epoch,loss,val_acc,epoch_time\n" + "".join(rows)


def _repeats(count: int) -> dict[str, str]:
    return {f"{n}.csv": _history(20, n) for n in range(count)}


def _cells(count: int) -> dict[str, str]:
    return {f"gpu_0_{n + 1}.csv": _history(20, n) for n in range(count)}


def _epochs(count: int) -> dict[str, str]:
    return {"log.csv": _history(count)}


def _step_rows(count: int) -> dict[str, str]:
    rows = (f"{n // 50},{n},{1 / (n + 1)}\n" for n in range(count))
    return {"metrics.csv": "epoch,step,train_loss\n" + "".join(rows)}


def _columns(count: int) -> dict[str, str]:
    header = ",".join(["epoch", "loss", *(f"norm_{n}" for n in range(count))])
    return {"log.csv": f"{header}\n" + "".join(f"{n},0.5{',1' * count}\n" for n in range(50))}


def _trainer(count: int) -> dict[str, str]:
    log = [{"epoch": n / 50, "step": n, "loss": 1 / n} for n in range(1, count + 1)]
    return {"trainer_state.json": json.dumps({"log_history": log})}


def _compare(place: Callable[[int], tuple[int, str, int]], root: Path, runs: int) -> Work:
    """`place` gives a run's batch, hardware and repeat."""
    folders = StudyFolder(root / "old"), StudyFolder(root / "new")
    data = DataSpec("made-up", "0" * 64, (4,), 2, 4096, 512)
    for folder in folders:
        for number in range(runs):
            batch, hardware, repeat = place(number)
            spec = RunSpec(Cell("mlp", "gpu", batch), Shape("gpu"), data, Training())
            record = Record(
                status="ok",
                spec=replace(spec, repeat=repeat),
                machine=Machine(hardware),
                timing=Timing(window_steps=[10] * 9, window_s=[0.1 + number % 7 / 1000] * 9),
            )
            store(folder, record)

    def work() -> None:
        old, new = map(load_results, folders)
        print_text(compare(old, new, 5.0), folders[1].root, new.manifest)

    return work

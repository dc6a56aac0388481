"""`trainmark history`: its error rates on simulated series, and its time for a year of folders.

The timings are made up, and are thrown away afterwards.
"""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

from benchmarks.fleet import show_share
from benchmarks.harness import Bench, python, show, worker
from trainmark.paths import StudyFolder
from trainmark.records.record import Record, new_id
from trainmark.records.write import to_json
from trainmark.tools.history.change_points import Trend, find_changes

FOLDERS, RUNS, TRIALS = 30, 3, 1000
YEAR, BATCHES = 365, (8, 16, 32, 64, 128, 256, 512, 750)


def run(bench: Bench) -> None:
    random = np.random.default_rng(0)
    for between, within in ((0.005, 0.01), (0.01, 0.01), (0.01, 0.03), (0.02, 0.02)):
        print(f"  folders scatter by {between:.1%}, and their {RUNS} runs by {within:.0%}")
        _error_rates(random, between, within)
    study = bench.configure({"grid": {"network": "mlp", "device": "cpu", "batch": 32}, "epochs": 3})
    folders = _a_year(bench.folder, worker(next(bench.jobs(study)))[0], random)
    command = ("-m", "trainmark", "history", *folders)
    seconds = [python(*command, cwd=bench.folder).seconds for _ in range(bench.rounds)]
    show(f"{YEAR} folders of {len(BATCHES) * RUNS} runs, s", seconds, at_most=30)


def _error_rates(random: np.random.Generator, between: float, within: float) -> None:
    def trend(truth: np.ndarray) -> Trend:
        noise = random.normal(0, between, (FOLDERS, 1)) + random.normal(0, within, (FOLDERS, RUNS))
        return find_changes((truth[:, None] * np.exp(noise)).tolist())

    # Any change that is reported counts here, even one below the threshold or for the better.
    unchanged = (trend(np.ones(FOLDERS)) for _ in range(TRIALS))
    show_share("unchanged, any change found", [bool(c.steps or c.drift) for c in unchanged], 0.05)
    dated = []
    for at in random.integers(3, FOLDERS - 2, TRIALS):
        steps = trend(np.where(np.arange(FOLDERS) >= at, 1.05, 1)).steps
        dated.append(any(abs(step.at - at) <= 1 for step in steps))
    show_share("a 5% step is dated to within one folder", dated)
    drifting = (trend(np.linspace(1, 1.1, FOLDERS)) for _ in range(TRIALS))
    show_share("a 10% drift is told from a step", [bool(c.drift and not c.steps) for c in drifting])


def _a_year(root: Path, model: Record, random: np.random.Generator) -> list[Path]:
    """With a step for the better in each cell, as `python` takes only exit status 0."""
    folders = [StudyFolder(root / f"night-{day}") for day in range(YEAR)]
    for day, folder in enumerate(folders):
        started = (datetime(2025, 1, 1, tzinfo=UTC) + timedelta(day)).isoformat()
        for batch, repeat in np.ndindex(len(BATCHES), RUNS):
            cell = replace(model.spec.cell, batch=BATCHES[batch])
            spec = replace(model.spec, cell=cell, repeat=repeat)
            factor = random.lognormal(0, 0.02) * (0.9 if day > 40 * (batch + 1) else 1)
            timing = replace(model.timing, window_s=[s * factor for s in model.timing.window_s])
            record = replace(model, id=new_id(), spec=spec, timing=timing, started_at=started)
            (folder.runs / spec.key).mkdir(parents=True, exist_ok=True)
            (folder.runs / spec.key / f"{repeat}-{record.id}.json").write_text(to_json(record))
    return [folder.root for folder in folders]

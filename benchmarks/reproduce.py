"""How often `reproduce` contradicts a study that is right, or confirms a lead that is gone.

python -m benchmarks.reproduce [--tries 400]

Made-up records of three repeats go through the real analysis. Nothing is trained. The second
machine is another one, and rounding has grown there into as much as another seed would give.
"""

import argparse
from collections import Counter

import numpy as np

from trainmark.analysis.load import CellRuns, Results
from trainmark.analysis.run import measure
from trainmark.analysis.summary import Summary, summarise
from trainmark.records.manifest import Manifest
from trainmark.records.record import History, Machine, Record, Timing
from trainmark.spec.cell import Cell
from trainmark.spec.run import DataSpec, RunSpec, Shape, Training
from trainmark.tools.reproduce.verdict import DIFFERS, check

DATA = DataSpec("made-up", "0" * 64, (8,), 2, 3200, 100)
SPEED_NOISE, LOSS_NOISE, EPOCHS = 0.02, 0.05, 3


def measured(speeds: np.ndarray, loss: float, cpu: str, random: np.random.Generator) -> Summary:
    rows = []
    for number, speed in enumerate(speeds):
        cell, runs = Cell("mlp", f"d{number}", 32), []
        for repeat in range(3):
            spec = RunSpec(cell, Shape("cpu"), DATA, Training(epochs=EPOCHS), repeat=repeat)
            losses = (loss * random.lognormal(0, LOSS_NOISE, (2, EPOCHS))).tolist()
            record = Record(
                status="ok",
                spec=spec,
                machine=Machine(cpu),
                timing=Timing(0, 0, 1, [100], [random.lognormal(0, SPEED_NOISE) / speed]),
                history=History([100] * EPOCHS, [1.0] * EPOCHS, loss=losses[0], val_loss=losses[1]),
            )
            runs.append(measure(record))
        rows.append(CellRuns(cell, cell.name, spec.shape, "ok", hardware=cpu, runs=tuple(runs)))
    manifest = Manifest(name="made-up", baseline={"device": "d0"})
    return summarise(Results(manifest, rows, [], [], []))


def rates(cells: int, tries: int, lead_here: float = 1.3, loss_here: float = 1.0) -> Counter[str]:
    """Every other cell was 1.3 times as fast as the baseline. The shares of what is said."""
    random, said = np.random.default_rng(cells), Counter[str]()
    leads = np.arange(cells) % 2
    for _ in range(tries):
        theirs = measured(1.3**leads, 1.0, "one", random)
        found = check(theirs, measured(lead_here**leads, loss_here, "other", random), {}, [])
        verdicts = [claim.verdict for claim in found.claims]
        said["contradicted"] += found.exit_status == DIFFERS
        said["a lead holds"] += "holds" in verdicts
        said["all leads hold"] += set(verdicts) == {"holds"}
    return Counter({what: count / tries for what, count in said.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=400)
    tries = parser.parse_args().tries
    truths = {"the same": {}, "no lead": {"lead_here": 1.0}, "losses doubled": {"loss_here": 2.0}}
    for cells in (2, 12, 100):
        for name, truth in truths.items():
            shares = rates(cells, tries if cells < 100 else tries // 4, **truth)
            shown = ", ".join(f"{what} {share:.1%}" for what, share in shares.items())
            print(f"{cells:3} cells, {name}: {shown}", flush=True)


if __name__ == "__main__":
    main()

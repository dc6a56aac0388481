"""The policies under the real Snakemake and worker. A script stands in for a slow framework."""

import pytest
from support.workflows import Workdir

from trainmark.analysis.load import load_results
from trainmark.analysis.summary import summarise

# A sample takes a megabyte, and a step the same time at any batch.
HUNGRY = """
import sys, time
from trainmark.timing import timed

held = b"x" * (int(sys.argv[1]) * 2**20)
for _ in timed(range(10_000)):
    time.sleep(0.02)
"""


@pytest.mark.slow
def test_the_largest_batch_under_a_cap_trains_and_half_as_much_again_does_not(tmp_path):
    def run(batches):
        grid = {"network": "hungry", "device": "small", "batch": batches}
        here = Workdir(tmp_path).configure(
            {"grid": grid, "epochs": None, "steps": 30, "baseline": {"batch": "max"}},
            devices={"small": {"kind": "cpu", "memory_mb": 400}},
            networks={"hungry": {"command": "python hungry.py {batch}"}},
        )
        here.run("--until", "study")
        return summarise(load_results(here.study)).rows, len(here.records())

    (tmp_path / "hungry.py").write_text(HUNGRY)
    (row,), records = run(["max"])
    found = row.of.cell.batch
    assert (row.of.status, len(row.of.runs), row.verdict) == ("ok", 1, "baseline")
    assert 200 < found < 400
    rows, later_records = run(["max", found * 3 // 2])
    assert [row.of.status for row in rows] == ["ok", "oom"]
    assert later_records == records + 1

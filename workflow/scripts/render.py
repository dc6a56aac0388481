"""render.py tables|plots|report|all STUDY...: make a study's outputs from its records."""

import sys
from pathlib import Path

import msgspec

from trainmark.machine.locks import host_lock
from trainmark.report.figures.picture import Picture
from trainmark.spec.paths import StudyFolder
from trainmark.workflow.script import plain_failure

step, folders = sys.argv[1], [StudyFolder(Path(root)) for root in sys.argv[2:]]
drawn = folders[0].work / "pictures.json"  # from plots to report, so that they are drawn once

with plain_failure(), host_lock(exclusive=False):
    # Under the lock, as importing these is itself heavy enough to disturb a timed run.
    from trainmark.report import outputs

    if step == "tables":
        outputs.write_tables(folders[0])
    elif step == "plots":
        drawn.write_bytes(msgspec.json.encode(outputs.write_figures(folders[0])))
    elif step == "report":
        pictures = msgspec.json.decode(drawn.read_bytes(), type=list[Picture])
        outputs.write_report(folders[0], pictures)
    else:
        for folder in folders:
            if folder.manifest.exists() or folder.runs.exists():
                outputs.render(folder)
                outputs.print_summary(folder)
            else:
                print(f"{folder.root} has nothing to draw yet. First run: snakemake --cores all")

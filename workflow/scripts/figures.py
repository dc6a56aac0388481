"""figures.py STUDY...: make each study's outputs from its records."""

import sys
from pathlib import Path

from trainmark.machine.locks import host_lock
from trainmark.paths import StudyFolder
from trainmark.workflow.script import as_a_job

with as_a_job(), host_lock(exclusive=False):
    # Under the lock, as importing these is itself heavy enough to disturb a timed run.
    from trainmark.report.outputs import render
    from trainmark.report.terminal import show

    for folder in (StudyFolder(Path(root)) for root in sys.argv[1:]):
        if folder.manifest.exists() or folder.runs.exists():
            show(render(folder), folder)
        else:
            print(f"{folder.root} has nothing to draw yet. First run: snakemake --cores all")

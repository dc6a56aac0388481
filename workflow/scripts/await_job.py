"""await_job.py OUTPUT: wait for the SLURM job that is already measuring these runs."""

import sys
from pathlib import Path

from trainmark.launch.launcher import RunGroup
from trainmark.workflow.script import as_a_job
from trainmark.workflow.slurm_jobs import await_job

with as_a_job():
    sys.exit(await_job(RunGroup.read(Path(sys.argv[1]).with_suffix(".json"))))

"""await_job.py TICKET.json: wait for the SLURM job that is already measuring this run."""

import sys
from pathlib import Path

from trainmark.launch.ticket import Ticket
from trainmark.workflow.script import plain_failure
from trainmark.workflow.slurm_jobs import await_job

with plain_failure():
    sys.exit(await_job(Ticket.read(Path(sys.argv[1]))))

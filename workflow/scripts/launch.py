"""launch.py TICKET.json THREADS: measure one run and store its record."""

import sys
from pathlib import Path

from trainmark.launch.launcher import launch
from trainmark.launch.ticket import Ticket
from trainmark.workflow.script import plain_failure

with plain_failure():
    ticket = Ticket.read(Path(sys.argv[1]))
    sys.exit(launch(ticket, int(ticket.slurm["cpus_per_task"] if ticket.slurm else sys.argv[2])))

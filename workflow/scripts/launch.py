"""launch.py OUTPUT THREADS: measure the runs whose jobs lie beside the rule's output."""

import sys
from pathlib import Path

from trainmark.launch.launcher import RunGroup, launch
from trainmark.workflow.script import as_a_job

with as_a_job():
    group = RunGroup.read(Path(sys.argv[1]).with_suffix(".json"))
    threads = group.resources["cpus_per_task"] if group.resources else sys.argv[2]
    sys.exit(launch(group.jobs, int(threads)))

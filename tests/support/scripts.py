"""A study of one script, planned and launched for real, without the time that Snakemake takes."""

import os
from contextlib import chdir
from unittest.mock import patch

from trainmark.launch.launcher import launch
from trainmark.launch.plan import make_plan
from trainmark.launch.queue import Queue
from trainmark.records.read import current, read_runs
from trainmark.records.record import new_id
from trainmark.study.config import Config


def queued(folder, script, command, args=None, device=None, grid=None, site=None, **settings):
    """The queue of its first wave, written out."""
    (folder / "train.py").write_text(script)
    grid = {"network": "own", "device": "cpu", "batch": 8} | (grid or {})
    length = {} if "seconds" in settings else {"steps": 5}
    config = Config(
        run="own",
        runtime="host",
        results=str(folder / "results"),
        devices={"cpu": device or {"kind": "cpu"}},
        networks={"own": {"command": command, "args": args or {}}},
        studies={"own": {"grid": grid, "repeats": 1, **length, **settings}},
    )
    with chdir(folder):
        [planned] = make_plan(config).studies
        queue = Queue(folder / new_id(), config, "host", site)
        for run in planned.pending():
            queue.add_run(planned.study, run)
    queue.write()
    return queue


def launched(folder, *arguments, **settings):
    """The runs' records and logs, in the order of their cells' names."""
    tickets = queued(folder, *arguments, **settings).tickets
    with chdir(folder), patch.dict(os.environ, TRAINMARK_LOCK=str(folder / "lock")):
        for ticket in tickets.values():
            launch(ticket, threads=1)
    ordered = [tickets[name] for name in sorted(tickets)]
    specs = [(ticket.folder, ticket.job.spec.key, ticket.job.spec.repeat) for ticket in ordered]
    return [current(read_runs(*spec))[-1] for spec in specs], [t.log.read_text() for t in ordered]

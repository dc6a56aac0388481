"""A study of one script, planned and launched for real, without the time that Snakemake takes."""

import os
from contextlib import chdir
from unittest.mock import patch

from trainmark.launch.launcher import launch
from trainmark.records.read import current, read_runs
from trainmark.records.record import new_id
from trainmark.study.config import Config
from trainmark.workflow.planning import make_plan
from trainmark.workflow.queue import Queue


def queued(folder, script, command, args=None, device=None, grid=None, site=None, **settings):
    """The queue of its first wave, written out."""
    (folder / "train.py").write_text(script)
    grid = {"network": "own", "device": "cpu", "batch": 8} | (grid or {})
    settings = {"audit": False} | settings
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
        queue.add_wave(planned, 1)
    queue.write()
    return queue


def launched(folder, *arguments, **settings):
    """The runs' records and logs, in the order of their cells' names."""
    queue = queued(folder, *arguments, **settings)
    with chdir(folder), patch.dict(os.environ, TRAINMARK_LOCK=str(folder / "lock")):
        for group in queue.groups.values():
            launch(group.jobs, threads=1)
    jobs = sorted(queue.jobs, key=lambda job: job.run_dir)
    runs = [read_runs(job.study, job.spec.key, job.spec.repeat) for job in jobs]
    return [current(each)[-1] for each in runs], [job.log.read_text() for job in jobs]

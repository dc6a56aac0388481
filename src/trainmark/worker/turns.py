"""The worker's side of taking turns: it says where it stands, and sleeps until it may go on."""

import os
import select
from collections.abc import Callable
from pathlib import Path

from trainmark.spec.job import Job, Stage
from trainmark.spec.paths import RunFolder
from trainmark.spec.world import World
from trainmark.worker.workload import Workload

_HEARTBEAT_S = 1.0


def await_turn(
    job: Job,
    world: World,
    workload: Workload,
    stage: Stage,
    progress: float = 0.0,
    must_stop: Callable[[], bool] = lambda: False,
) -> None:
    if job.takes_turns:
        if world.rank == 0:
            _ask(RunFolder(Path(job.run_dir)), f"{stage} {progress}\n", must_stop)
        workload.largest_on_any_rank([0.0])  # where the other ranks wait for it


def _ask(folder: RunFolder, wish: str, must_stop: Callable[[], bool]) -> None:
    granted = os.open(folder.turn_granted, os.O_RDWR)
    try:
        folder.turn_wanted.write_text(wish)
        while not select.select([granted], [], [], _HEARTBEAT_S)[0]:
            if must_stop():
                return
            folder.heartbeat.touch()
        os.read(granted, 1)
    finally:
        os.close(granted)

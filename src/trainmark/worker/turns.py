"""The worker's side of taking turns: it says where it stands, and sleeps until it may go on."""

import os
import select
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from trainmark.machine.gpu_sensors import Gpus
from trainmark.spec.errors import UserError
from trainmark.spec.job import Job, Stage
from trainmark.spec.paths import RunFolder
from trainmark.spec.world import World
from trainmark.worker.workload import Workload

_HEARTBEAT_S = 1.0
# Shares of a GPU's memory: what other runs may always hold, and what all may hold together.
_NEGLIGIBLE_SHARE, _CROWDED_SHARE = 0.05, 0.5


@contextmanager
def leaving_a_crowded_gpu(job: Job) -> Iterator[None]:
    """cuDNN and XLA try only the kernels whose scratch space is free, and keep their choice.

    So a run that chose beside others could be slower than alone. The launcher gives it the GPU
    to itself when it fails.
    """
    shape = job.spec.shape
    gpus = Gpus((shape.replicas or 1) if job.takes_turns and shape.kind == "gpu" else 0)
    has_company = gpus.used_share() > _NEGLIGIBLE_SHARE

    def check() -> None:
        if has_company and gpus.used_share() > _CROWDED_SHARE:
            raise UserError("Other runs hold too much of the GPU's memory.")

    check()
    yield
    check()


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

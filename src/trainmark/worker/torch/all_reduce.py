"""A workload whose step is one all-reduce, to measure the links between devices."""

from collections.abc import Callable

import numpy as np
import torch
from torch import distributed

from trainmark.job import Job
from trainmark.records.record import Cost, Evidence
from trainmark.spec.errors import UserError
from trainmark.spec.world import World
from trainmark.worker.observe.profile import Profile
from trainmark.worker.torch.devices import Place
from trainmark.worker.workload import Clock, Observer, OnWindow, Stateless, Workload

# Large enough that bandwidth decides, and not latency. NVLink peaks only at a gigabyte or more.
MEGABYTES = {"cpu": 16, "gpu": 2048}


def start(job: Job, threads: int) -> Workload:
    return AllReduce(Place(job.spec, threads, World.here()))


class AllReduce(Stateless):
    def __init__(self, place: Place) -> None:
        self.place, self.accelerator = place, place.accelerator

    def load(self) -> None:
        args = dict(self.place.spec.network.args)
        megabytes = args.pop("megabytes", MEGABYTES[self.place.spec.shape.kind])
        if args:
            raise UserError(f"all-reduce has no argument '{min(args)}'. It takes megabytes.")
        self.values = torch.zeros(int(megabytes * 2**20) // 4, device=self.place.device)

    def train(self, windows: list[np.ndarray], on_window: OnWindow, clock: Clock) -> None:
        for window in windows:
            started = clock()
            for _ in window:
                distributed.all_reduce(self.values)
            self.place.wait()
            if not on_window(np.zeros((len(window), 2)), clock() - started):
                return

    def largest_on_any_rank(self, values: list[float]) -> list[float]:
        return self.place.largest_on_any_rank(values)

    def size(self) -> Cost:
        return Cost(reduced_bytes=self.values.nbytes)

    def evidence(self, observed: Observer) -> Evidence:
        distributed.all_reduce(self.values.fill_(1))
        sums_right = bool((self.values == self.place.size).all())
        self.values.zero_()
        return Evidence(replicas=self.place.size, replicas_agree=sums_right, native=True)

    def profile(self, work: Callable[[], object]) -> Profile:
        return self.place.profile(work)
